"""Mixed-precision training for PyTorch, as a compiler. The public interface is these names and `integrations`."""

from ampfx import _saved, amp, optimizers, parallel  # noqa: F401  # `_saved` registers how models are pickled.
from ampfx._errors import AmpfxError, NonFiniteError
from ampfx.capture._region import fp32
from ampfx.inspection.diagnose._diagnose import diagnose
from ampfx.inspection.explain._explain import explain
from ampfx.inspection.export._export import export
from ampfx.model._fp32_weights import fp32_weights
from ampfx.model._transform import restore, transform
from ampfx.optim._scaler import Scaler
from ampfx.replay._decorator import cuda_graph
from ampfx.tuning._tune import tune

__version__ = "0.2.0"
__all__ = [
    "AmpfxError",
    "NonFiniteError",
    "Scaler",
    "amp",
    "cuda_graph",
    "diagnose",
    "explain",
    "export",
    "fp32",
    "fp32_weights",
    "optimizers",
    "parallel",
    "restore",
    "transform",
    "tune",
]
