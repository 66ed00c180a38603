"""The parts of apex that ampfx does not have, each with what replaces it."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from typing import NoReturn

from ampfx._errors import AmpfxError

REPLACEMENTS = {
    "parallel.Reducer": "ampfx.parallel.DistributedDataParallel",
    "parallel.multiproc": "torchrun",
    "parallel.create_syncbn_process_group": "torch.distributed.new_subgroups",
    "optimizers.FusedMixedPrecisionLamb": "ampfx.optimizers.FusedLAMB",
    "optimizers.FP16_Optimizer": 'amp.initialize(model, optimizer, opt_level="O2")',
    "mlp": "torch.nn.Linear",
    "fused_dense": "torch.nn.Linear",
    "RNN": "torch.nn.LSTM or torch.nn.GRU",
    "reparameterization": "torch.nn.utils.parametrizations.weight_norm",
    "transformer": "torch.distributed.tensor.parallel",
    "pyprof": "torch.profiler",
    "contrib": "torch's own ops, such as scaled_dot_product_attention and cross_entropy, which ampfx fuses",
}


class LackingError(AmpfxError, ModuleNotFoundError):
    """A `ModuleNotFoundError`, so that a script's own fallback for a missing apex still runs."""


class LackingAttributeError(AmpfxError, AttributeError):
    """Likewise for `hasattr`."""


def _message(part: str) -> str:
    fix = REPLACEMENTS.get(part, "the parts that ampfx's page on migrating lists")
    return f"ampfx stands in for apex, but has no apex.{part}. Use {fix}."


def refuse(part: str) -> NoReturn:
    raise LackingError(_message(part), name=f"apex.{part}")


def lacking(package: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def missing(name: str) -> NoReturn:
        part, caller = f"{package}.{name}".lstrip("."), sys._getframe(1)
        if part not in REPLACEMENTS:
            raise AttributeError(f"module {f'ampfx.{package}' if package else 'apex'!r} has no attribute {name!r}")
        if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":  # No exception can be of both kinds.
            refuse(part)
        raise LackingAttributeError(_message(part))

    return missing
