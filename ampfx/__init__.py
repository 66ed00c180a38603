"""Mixed-precision training for PyTorch, as a compiler. The names here are the whole public interface."""

from ampfx._errors import AmpfxError, NonFiniteError
from ampfx._transform import restore, transform
from ampfx.capture._region import fp32
from ampfx.inspection._diagnose import diagnose
from ampfx.inspection._explain import explain
from ampfx.inspection._export import export
from ampfx.training._scaler import Scaler

__version__ = "0.1.0"
__all__ = ["AmpfxError", "NonFiniteError", "Scaler", "diagnose", "explain", "export", "fp32", "restore", "transform"]
