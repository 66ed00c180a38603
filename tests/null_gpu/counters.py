"""What the null GPU's library has counted. Import it only in a process that runs on the null GPU."""

import contextlib
import ctypes
import dataclasses

_LIBRARY = ctypes.CDLL("libcuda.so.1")
_LOG = (ctypes.c_char_p * (1 << 20)).in_dll(_LIBRARY, "null_gpu_log")  # LOG_SIZE in driver.c.

launches = ctypes.c_long.in_dll(_LIBRARY, "null_gpu_launches")
waits = ctypes.c_long.in_dll(_LIBRARY, "null_gpu_waits")
copies = ctypes.c_long.in_dll(_LIBRARY, "null_gpu_copies")
"""Whether copies and fills move bytes. They must not once `ops` does that, and need not if nothing is computed."""
_flag = ctypes.c_long.in_dll(_LIBRARY, "null_gpu_flag")


@dataclasses.dataclass
class Counts:
    launches: list[str] = dataclasses.field(default_factory=list)
    """The name of each kernel, copy and fill, in order."""
    waits: int = 0
    """How often the host waited for the device."""


@contextlib.contextmanager
def counted():
    """Gives the `Counts` of a block, which are filled in when it ends."""
    counts, first_launch, first_wait = Counts(), launches.value, waits.value
    yield counts
    counts.launches = [_LOG[at % len(_LOG)].decode() for at in range(first_launch, launches.value)]
    counts.waits = waits.value - first_wait


@contextlib.contextmanager
def flags_read_as(value):
    """While nothing is computed, what the host finds in a bool that it reads. Outside this block, it is True."""
    before, _flag.value = _flag.value, value
    try:
        yield
    finally:
        _flag.value = before
