"""Mixed-precision training for PyTorch, as a compiler. The public interface is these names and `integrations`."""

from ampfx import amp, optimizers, parallel
from ampfx._errors import AmpfxError, NonFiniteError
from ampfx._transform import restore, transform
from ampfx.capture._region import fp32
from ampfx.inspection._diagnose import diagnose
from ampfx.inspection._explain import explain
from ampfx.inspection._export import export
from ampfx.training._scaler import Scaler

__version__ = "0.1.0"
__all__ = [
    "AmpfxError",
    "NonFiniteError",
    "Scaler",
    "amp",
    "diagnose",
    "explain",
    "export",
    "fp32",
    "optimizers",
    "parallel",
    "restore",
    "transform",
]
