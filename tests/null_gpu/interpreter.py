"""Fits Triton's interpreter to the null GPU, where it gives ampfx's kernels their numbers."""

import functools
import inspect
import threading

import triton
from triton.runtime import interpreter

from null_gpu import replay


@functools.cache
def adapt():
    executor, run_grid, patch_language = (
        interpreter.GridExecutor,
        interpreter.GridExecutor.__call__,
        interpreter._patch_lang,
    )
    lock, patched = threading.Lock(), set()

    def run_alone(self, *args, **kwargs):
        if replay.is_recording():
            return replay.record(functools.partial(run_alone, self), args, kwargs)
        with lock:  # The interpreter's state is global, and DataParallel launches from several threads.
            patched.clear()
            return run_grid(self, *args, **kwargs)

    def patch_once(function):
        """Triton patches its language again for each call of a helper, which is half of a launch's time."""
        modules = frozenset(filter(inspect.ismodule, function.__globals__.values()))
        if modules in patched:
            return None
        patched.add(modules)
        undo = patch_language(function)
        # Triton 3.6 calls int() on an array of one element here, which NumPy 2.4 refuses.
        triton.language.tensor.__index__ = lambda self: int(self.handle.data.item())
        return undo

    executor.__call__, interpreter._patch_lang = run_alone, patch_once
    # It would copy its arguments to the host and back, which waits, and leaves tables of addresses pointing elsewhere.
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *args: None
