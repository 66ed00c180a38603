"""The models and optimizers that one scaler serves. It keeps none of them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch

from ampfx._torch.modules import parameters_in
from ampfx.optim._optimizer_state import half_weights_of, params_of
from ampfx.optim._ranks import Replicas, is_distributed
from ampfx.optim._running_stats import RunningStats


class Model(Protocol):
    """A transformed model, as far as the scaler needs it."""

    replicas: Replicas | None
    statistics: dict[Any, RunningStats]
    """Batchnorm statistics from before each module's last forward, if that was since the last step."""

    @property
    def has_half_weights(self) -> bool: ...

    @property
    def needs_scaling(self) -> bool: ...

    def modules(self) -> list[torch.nn.Module]: ...

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]: ...

    def before_scaled_backward(self, leaves: list[torch.Tensor]) -> None: ...


class ScalerRegistry:
    """The models and optimizers of one scaler, held weakly."""

    def __init__(self) -> None:
        # Dicts keep their order, which the collectives of different ranks depend on.
        self.models: weakref.WeakKeyDictionary[Model, None] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        """Each with the reason that its last step was not fused, if it was not."""

    def parameters(self) -> list[torch.Tensor]:
        """Every trained parameter that they hold now, some more than once."""
        held = *(parameters_in(model.modules()) for model in self.models), *map(params_of, self.optimizers)
        return [param for params in held for param in params if param.requires_grad]

    def may_have_half_weights(self) -> bool:
        if any(model.has_half_weights for model in self.models):
            return True
        return any(map(half_weights_of, self.optimizers))

    def names(self, params: Iterable[torch.Tensor]) -> list[str]:
        known = {}
        for optimizer in self.optimizers:
            for index, group in enumerate(optimizer.param_groups):
                known.update({id(p): f"param_groups[{index}]['params'][{at}]" for at, p in enumerate(group["params"])})
        for model in self.models:
            known.update({id(param): name for name, param in model.named_parameters()})
        return [known.get(id(param), f"a tensor of shape {tuple(param.shape)}") for param in params]

    def group_with_strays(self, params: list[torch.Tensor]) -> Any:
        """DDP's process group, if some of these parameters are under DDP and some not: ranks could then disagree."""
        if not is_distributed():
            return None
        replicas = [model.replicas for model in self.models if model.replicas is not None and model.replicas.wrapper()]
        if not replicas:
            return None
        ids = set(map(id, params))
        owners = [each for each in replicas if not each.ids.isdisjoint(ids)]
        return owners[0].group if owners and ids.difference(*(each.ids for each in owners)) else None

    def repair_statistics(self) -> None:
        """Once more at the step: a checkpoint's recomputation updates the statistics again."""
        for model in self.models:
            while model.statistics:
                model.statistics.popitem()[1].repair()


def distinct(*groups: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for group in groups for tensor in group}.values())
