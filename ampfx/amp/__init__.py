"""apex.amp's interface, as a thin layer over `transform` and `Scaler`: write `from ampfx import amp`."""

from ampfx._lacking import lacking
from ampfx.amp._functions import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from ampfx.amp._handle import init
from ampfx.amp._initialize import initialize
from ampfx.amp._scale_loss import master_params, scale_loss
from ampfx.amp._state import STATE as _amp_state  # noqa: F401, N811
from ampfx.amp._state import load_state_dict, state_dict

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
__getattr__ = lacking("amp")
