"""`ampfx run`: runs a script with `import apex` resolving to ampfx.

The stand-in is a package on PYTHONPATH, so the processes that the script starts find it too.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ampfx import amp, optimizers, parallel
from ampfx._errors import ArgumentError
from ampfx._lacking import lacking, refuse
from ampfx.amp import _fp16_utils, _multi_tensor, _normalization

_PARTS = {
    "amp": amp,
    "optimizers": optimizers,
    "parallel": parallel,
    "normalization": _normalization,
    "fp16_utils": _fp16_utils,
    "multi_tensor_apply": _multi_tensor,
}
# The files of apex's that scripts import from directly.
_INSIDE = {
    "amp": ("amp", "frontend", "handle", "_amp_state"),
    "optimizers": ("fused_adam", "fused_sgd", "fused_lamb", "fused_novograd", "fused_adagrad"),
    "parallel": ("distributed", "sync_batchnorm", "optimized_sync_batchnorm", "LARC"),
    "normalization": ("fused_layer_norm",),
    "fp16_utils": ("fp16util", "fp16_optimizer"),
    "multi_tensor_apply": ("multi_tensor_apply",),
}


class _Refuser:
    """An import finder that refuses the parts of apex that ampfx lacks. Those that it has are in `sys.modules`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        is_only_asked = sys._getframe(2).f_code.co_name == "find_spec"  # By importlib.util, which wants None.
        if name.startswith("apex.") and not is_only_asked:
            refuse(name.removeprefix("apex."))


def stand_in_for_apex() -> None:
    vars(sys.modules["apex"]).update(_PARTS, __getattr__=lacking(""))
    for name, module in _PARTS.items():
        sys.modules.update({f"apex.{part}": module for part in (name, *(f"{name}.{inner}" for inner in _INSIDE[name]))})
        vars(module).setdefault("__path__", [])  # So that an import below it gets as far as the refuser.
    vars(_normalization)["fused_layer_norm"] = _normalization
    sys.meta_path.insert(0, _Refuser())


def run(words: Sequence[str]) -> int:
    """`words` are a script, `-m` and a module, or a program such as torchrun, and then its arguments."""
    if not words:
        raise ArgumentError("ampfx run needs a script, but got none. Use, for example, ampfx run train.py --epochs 3.")
    program = shutil.which(words[0]) or shutil.which(words[0], path=str(Path(sys.executable).parent))
    if words[0] == "-m" or (Path(words[0]).is_file() and (words[0].endswith(".py") or program is None)):
        command = [sys.executable, *words]
    elif program is not None:
        command = [program, *words[1:]]
    else:
        raise ArgumentError(f"ampfx run needs a script or a program, but {words[0]!r} is neither. Check the path.")
    path = [str(Path(__file__).with_name("shim")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    if sys.platform == "win32":
        return subprocess.call(command, env=environment)
    os.execve(command[0], command, environment)  # So that signals and the exit code are the script's own.
