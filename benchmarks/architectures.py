"""Run unedited architectures from transformers, timm and torchvision at O1 and O2, and write the table of results.

    python benchmarks/architectures.py [names ...] [--jobs 2] [--out table.md]

Each model is small and has random weights. Its gradients must be within 4% of fp32's, or within three times
torch.autocast's own error, which is large where a batchnorm sees few values. The table's shares are of the forward's
matmul, convolution and attention work. They are lower bounds, since the counter cannot see ampfx's attention kernel.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import copy
import multiprocessing
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from architecture_list import ARCHITECTURES
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import ampfx
from ampfx.tuning._gradients import relative_error

LEVELS = ("O1", "O2")


class MatmulWork(TorchDispatchMode):
    """Counts the floating-point operations of matmuls, convolutions and attention, as they reach their kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.total = self.in_half = self.in_graphs = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo stands aside while this mode is on.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        work = self._work(op.overloadpacket, args, kwargs or {}, result)
        if work:
            frame = sys._getframe()
            while frame is not None and not frame.f_code.co_filename.startswith("<eval_with_key>"):
                frame = frame.f_back
            self.total += work
            self.in_half += work * (args[0].element_size() == 2)
            self.in_graphs += work * (frame is not None)
        return result

    @staticmethod
    def _work(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
        if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            return 4 * args[0].numel() * args[1].shape[-2]
        if op is torch.ops.aten._grouped_mm:
            return 2 * args[0].numel() * args[1].shape[-1]
        if op is torch.ops.aten.mkldnn_rnn_layer:
            return 2 * args[0].shape[:2].numel() * (args[1].numel() + args[2].numel())
        return flop_registry[op](*args, **kwargs, out_val=result) if op in flop_registry else 0


def gradients(
    model: torch.nn.Module, loss: Callable[..., torch.Tensor], backward: Callable[..., Any]
) -> list[torch.Tensor]:
    torch.manual_seed(1)
    model.zero_grad()
    backward(loss(model))
    return [torch.zeros_like(param) if param.grad is None else param.grad for param in model.parameters()]


def check(name: str) -> tuple[bool, str]:
    """Whether it passes, and its line of the table."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    plain, loss = ARCHITECTURES[name]()
    copies = [copy.deepcopy(plain) for _ in LEVELS]
    want = gradients(plain, loss, torch.Tensor.backward)
    try:
        peer = relative_error(gradients(plain, torch.autocast("cpu")(loss), torch.Tensor.backward), want)
    except RuntimeError:
        peer = None
    cells, passed = [name, "raises" if peer is None else f"{peer:.1%}"], True
    for level, model in zip(LEVELS, copies, strict=True):
        try:
            # With torch's own dropout, so that the masks are those of the fp32 run, and with torch's half kernels
            # on any CPU, so that the counter sees the planned dtypes.
            model, scaler = ampfx.transform(model, level, dtype="bf16", disable_passes=["fast_dropout", "emulate_bf16"])
            error = relative_error(gradients(model, loss, scaler.backward), want)
            stepped = not scaler.step(torch.optim.SGD(model.parameters(), 0.0)).skipped
            torch.manual_seed(1)
            with MatmulWork() as work:
                loss(model)
            good = stepped and error <= max(0.04, 3 * peer if peer is not None and peer < 1 else 0)
            cells += [
                f"{error:.1%}" + " FAILS" * (not good),
                f"{work.in_half / work.total:.0%}",
                f"{work.in_graphs / work.total:.0%}",
            ]
        except Exception as failure:
            good = False
            cells += [f"FAILS: {type(failure).__name__} {str(failure).splitlines()[0][:100]}", "", ""]
        passed &= good
    torch.compiler.reset()
    return passed, f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="by default all")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a file for the table, in Markdown")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"no architecture is named {min(unknown)}; choose from {', '.join(ARCHITECTURES)}")
    headings = [
        "model",
        "autocast error",
        *(f"{level} {what}" for level in LEVELS for what in ("error", "half", "graphs")),
    ]
    lines, failed = [f"| {' | '.join(headings)} |", "|---" + "|--:" * 7 + "|"], 0
    print(*lines, sep="\n")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for passed, line in pool.map(check, options.names or ARCHITECTURES):
            print(line, flush=True)
            lines.append(line)
            failed += not passed
    if options.out:
        options.out.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
