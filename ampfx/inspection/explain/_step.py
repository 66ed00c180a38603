"""What a model's scaler will run, described without running it."""

from __future__ import annotations

import dataclasses

import torch
from torch.fx import GraphModule

from ampfx.kernels.step._select import kernels_for
from ampfx.optim._scaler import Scaler

_WORK = {
    "seed": "scaled backward",
    "unscale": "unscale, overflow check and norm",
    "update": "clip and update",
    "update_scale": "scale update",
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One operation of the step, and the implementation that runs it on a device."""

    name: str
    work: str
    implementation: str
    """"Triton", "Numba", "foreach" or "reference"."""
    device: str


def kernels_in(graphs: list[GraphModule]) -> list[Kernel]:
    found = []
    for graph in graphs:
        for node in graph.graph.nodes:
            if node.op == "call_method" and node.target in _WORK:
                kernels = kernels_for(node.meta["device"])
                implementation = kernels.first_use.replaced.get(node.target, kernels.name)
                found.append(Kernel(node.target, _WORK[node.target], implementation, str(node.meta["device"])))
    return found


def step_notes(scaler: Scaler, devices: tuple[torch.device, ...]) -> list[str]:
    """The step's fallbacks."""
    notes = []
    for kernels in map(kernels_for, devices):
        notes += [message for topic, message in kernels.first_use.notices.messages.items() if topic != "missing"]
        if kernels.missing:
            notes.append(f"the step runs on the {kernels.name} kernels: {kernels.missing}")
    for optimizer, reason in scaler._general_paths():
        notes.append(
            f"{type(optimizer).__name__} takes the general path ({reason}): its own step does the update, and each "
            "step waits for the device once."
        )
    return notes
