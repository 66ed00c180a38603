"""Fine-tune the pretrained distilgpt2 on real text, in plain fp32 and at each of ampfx's levels.

python examples/finetune_distilgpt2.py [your_text.txt]
"""

from __future__ import annotations

import argparse
import codecs
import copy
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import ampfx

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH, HELD_OUT_BATCHES = 4, 64, 8
console = Console()


class Result(NamedTuple):
    name: str
    first_loss: float
    last_loss: float
    held_out_loss: float
    first_step_seconds: float
    step_seconds: float
    skipped: int


def read_text(path: Path | None, encoding: str | None) -> str:
    """The user's file, or the prose of Python's own `help()`."""
    if path is None:
        return "\n\n".join(dict.fromkeys(topics.values()))
    try:
        data = path.read_bytes()
        by_mark = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = data.decode(encoding or by_mark)
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    except LookupError:
        raise SystemExit(f"--encoding must name a text encoding, such as cp1252, but got {encoding!r}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(
            f"{path} is not {error.encoding} at byte {error.start}. Name its encoding, such as --encoding cp1252."
        ) from None
    if "\0" in text:
        raise SystemExit(f"{path} has NUL bytes, which text does not. If it is UTF-16, pass --encoding utf-16-le.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def make_batches(ids: list[int], steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Training batches, and held-out batches from the last tenth of the text."""
    least = 10 * BATCH * LENGTH
    if len(ids) < least:
        raise SystemExit(f"The text must have at least {least:,} tokens, but it has {len(ids):,}. Use a longer one.")
    rows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    train, held_out = rows[: -(len(rows) // 10)], rows[-(len(rows) // 10) :]
    generator = torch.Generator().manual_seed(0)
    count = min(HELD_OUT_BATCHES, len(held_out) // BATCH)
    held_out = held_out[torch.randperm(len(held_out), generator=generator)[: count * BATCH]].view(count, BATCH, LENGTH)
    return train[torch.randint(len(train), (steps, BATCH), generator=generator)], held_out


@torch.no_grad()
def evaluate(model: torch.nn.Module, batches: torch.Tensor) -> float:
    model.eval()
    return statistics.mean(model(input_ids=ids, labels=ids).loss.item() for ids in batches)


def finetune(
    pretrained: torch.nn.Module,
    level: str,
    dtype: str | None,
    train: torch.Tensor,
    held_out: torch.Tensor,
    show_plan: bool,
    saves_memory: bool,
    fp8: bool | str = False,
) -> Result:
    """`level` "fp32" is plain torch, without ampfx."""
    model, scaler = copy.deepcopy(pretrained).train(), None
    if level != "fp32":
        # With torch's own dropout, every run has fp32's masks, and the losses differ by precision alone.
        options = {"lazy_logits": True, "activation_memory": 0.5} if saves_memory else {}
        model, scaler = ampfx.transform(model, level, dtype=dtype, fp8=fp8, disable_passes=["fast_dropout"], **options)
    kind = ampfx.optimizers.AdamW8bit if saves_memory else torch.optim.AdamW
    optimizer = kind(model.parameters(), lr=5e-5, fused=scaler is None)
    torch.manual_seed(0)
    losses, seconds, skipped = [], [], 0
    for ids in track(train, f"{level:4}", console=console, transient=True):
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        if scaler is None:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        else:
            scaler.backward(loss)
            skipped += scaler.step(optimizer, max_grad_norm=1.0).skipped
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    if show_plan:
        print(ampfx.explain(model, kwargs={"input_ids": train[0], "labels": train[0]}), end="\n\n")
    # Every run is judged in fp32, so that the losses compare the weights that were learnt.
    held_out_loss = evaluate(ampfx.restore(model), held_out)
    return Result(level, losses[0], losses[-1], held_out_loss, seconds[0], statistics.median(seconds[1:]), skipped)


def show(results: list[Result]) -> None:
    table = Table(
        "",
        "train loss",
        "held out",
        "vs fp32",
        "step 1",
        "step",
        "speed",
        "skips",
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
    )
    plain = results[0]
    for result in results:
        table.add_row(
            result.name,
            f"{result.first_loss:.2f} > {result.last_loss:.2f}",
            f"{result.held_out_loss:.4f}",
            f"{result.held_out_loss / plain.held_out_loss - 1:+.2%}",
            f"{result.first_step_seconds:.1f} s",
            f"{result.step_seconds * 1000:.0f} ms",
            f"{plain.step_seconds / result.step_seconds:.2f}x",
            str(result.skipped),
        )
    console.print(table)
    console.print("The runs take turns, so the speeds are a rough guide; benchmarks/run.py interleaves them.")


def main(argv: list[str] | None = None) -> list[Result]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a text file; by default Python's own help prose")
    parser.add_argument("--encoding", help="the file's encoding; by default UTF-8, or UTF-16 with a byte-order mark")
    parser.add_argument("--levels", nargs="+", choices=["O0", "O1", "O2", "O3"], default=["O0", "O1", "O2", "O3"])
    parser.add_argument("--dtype", choices=["bf16", "fp16"], help="by default bf16, or fp16 on a GPU without it")
    parser.add_argument(
        "--save-memory", action="store_true", help="use AdamW8bit, lazy_logits and activation_memory=0.5 above O0"
    )
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if options.steps < 2:
        parser.error(f"--steps must be at least 2, but got {options.steps}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, but torch finds none; use --device cpu")

    text = read_text(options.text, options.encoding)
    transformers.logging.set_verbosity_error()
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"]
    train, held_out = (batches.to(options.device) for batches in make_batches(ids, options.steps))
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).to(options.device)
    console.print(
        f"{MODEL} on {len(ids):,} tokens: held-out loss {evaluate(pretrained, held_out):.4f} before training\n"
    )
    shown = "O2" if "O2" in options.levels else options.levels[-1]
    results = [
        finetune(
            pretrained,
            level,
            options.dtype,
            train,
            held_out,
            level == shown,
            options.save_memory and level not in ("fp32", "O0"),
        )
        for level in ["fp32", *options.levels]
    ]
    show(results)
    return results


if __name__ == "__main__":
    main()
