"""The parts of apex that ampfx does not have, each with what replaces it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from ampfx._errors import AmpfxError

_O2 = 'amp.initialize(model, optimizer, opt_level="O2")'
REPLACEMENTS = {
    "amp.init": "amp.initialize(model, optimizer)",
    "parallel.Reducer": "ampfx.parallel.DistributedDataParallel",
    "parallel.LARC": "a LARS or LARC optimizer, such as timm.optim.Lars(trust_clip=True)",
    "parallel.multiproc": "torchrun",
    "parallel.create_syncbn_process_group": "torch.distributed.new_subgroups",
    "optimizers.FusedLAMB": "a LAMB optimizer, such as timm.optim.Lamb",
    "optimizers.FusedMixedPrecisionLamb": "a LAMB optimizer, such as timm.optim.Lamb",
    "optimizers.FusedNovoGrad": "a NovoGrad optimizer, such as timm.optim.NvNovoGrad",
    "optimizers.FusedAdagrad": "torch.optim.Adagrad",
    "optimizers.FP16_Optimizer": _O2,
    "fp16_utils": _O2,
    "normalization": "torch.nn.LayerNorm or torch.nn.RMSNorm",
    "multi_tensor_apply": "torch's foreach and fused optimizers",
    "mlp": "torch.nn.Linear",
    "fused_dense": "torch.nn.Linear",
    "RNN": "torch.nn.LSTM or torch.nn.GRU",
    "reparameterization": "torch.nn.utils.parametrizations.weight_norm",
    "transformer": "torch.distributed.tensor.parallel",
    "pyprof": "torch.profiler",
    "contrib": "torch's own ops, such as scaled_dot_product_attention and cross_entropy, which ampfx fuses",
}


class LackingError(AmpfxError, ImportError):
    """An `ImportError`, so that a script's own fallback for a missing apex still runs."""


def refuse(part: str) -> NoReturn:
    fix = REPLACEMENTS.get(part, "the public names of apex.amp, apex.parallel and apex.optimizers")
    raise LackingError(f"ampfx stands in for apex, but has no apex.{part}. Use {fix}.")


def lacking(package: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def missing(name: str) -> NoReturn:
        part = f"{package}.{name}".lstrip(".")
        if part in REPLACEMENTS:
            refuse(part)
        raise AttributeError(f"module {f'ampfx.{package}' if package else 'apex'!r} has no attribute {name!r}")

    return missing
