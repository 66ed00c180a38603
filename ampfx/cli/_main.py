"""The command line's arguments, its commands, and its exit codes."""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from rich.console import Console

import ampfx
from ampfx._errors import AmpfxError, ArgumentError
from ampfx._progress import no_progress
from ampfx._sources import Source, users_line
from ampfx.cli import _arguments, _bench, _factory, _run
from ampfx.cli._environment import environment
from ampfx.inspection._model_copy import options_of
from ampfx.inspection._report import Printable, Report, as_text
from ampfx.inspection._sample import state_kept
from ampfx.inspection.diagnose._diagnose import TOLERANCE, diagnose_call, parse_tolerance
from ampfx.inspection.explain._explain import explain_call
from ampfx.model._model_state import state_of
from ampfx.model._options import parse_dtype, parse_level, parse_share
from ampfx.tuning import _variants
from ampfx.tuning._sample import Sample, own_loss
from ampfx.tuning._tune import check_limits, tune_sample

_FOUND, _SLIP, _RAISED, _INTERRUPTED = 1, 2, 3, 130
_EXIT_CODES = """
Exit codes: 0 all is well; 1 diagnose found a non-finite or inaccurate op, or a variant of bench failed; 2 a slip in
the arguments or the factory; 3 the model's own code raised."""


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", help="bf16 or fp16 (default: bf16, but fp16 on a GPU without it)")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="default: cuda if there is one",
    )
    parser.add_argument("--traceback", action="store_true", help="show the whole traceback of an error")


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "ampfx",
        description="Mixed-precision training for PyTorch, as a compiler.",
        epilog=_EXIT_CODES,
        formatter_class=raw,
    )
    parser.add_argument("--version", action="version", version=f"ampfx {ampfx.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", formatter_class=raw)
        made.set_defaults(run=run)
        if name not in ("env", "run"):
            made.epilog = _factory.HELP + _EXIT_CODES
            made.add_argument("model", metavar="MODEL", help="file.py:factory or package.module:factory")
            add_machine_arguments(made)
        return made

    explain = command("explain", _explain, "show each op's dtype, with the reason and the source line")
    explain.add_argument("--level", default="O1", help="O1, O2 or O3 (default: O1)")
    _arguments.add_option_arguments(explain, has_step=False)
    diagnose = command("diagnose", _diagnose, "find where a NaN or a wrong result began, and what to keep in fp32")
    diagnose.add_argument("--level", help="O1, O2 or O3 (default: a transformed model's own, or else O1)")
    diagnose.add_argument(
        "--tolerance", type=float, default=TOLERANCE, help="the relative error to allow (default: %(default)s)"
    )
    _arguments.add_fp8_argument(diagnose, "transform with")
    for made in (explain, diagnose):
        made.add_argument(
            "--keep-fp32", nargs="+", default=[], metavar="NAME", help="modules, by name or glob, that stay fp32"
        )
        made.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
        made.add_argument("--json", type=Path, metavar="FILE", help="also write it as JSON; with -, print only that")
    tune = command("tune", _tune, "find the fastest options for a model, and print the call to paste")
    tune.add_argument("--max-memory", type=float, metavar="GIB", help="the most that a step may take")
    tune.add_argument("--lossy", action="store_true", help="also try half weights, 8-bit optimizer state and FP8")
    tune.add_argument("--seconds", type=float, default=300, help="the time to take (default: %(default)s)")
    _bench.add_arguments(command("bench", _run_bench, "time a training step against fp32 and torch.autocast"))
    command("env", _env, "print versions, the hardware's dtypes and the kernels in use")
    made = command("run", lambda options: _run.run(options.words), "run a script with `import apex` resolving to ampfx")
    made.usage = "ampfx run (SCRIPT | -m MODULE | PROGRAM) [ARGUMENTS ...]"
    made.epilog = "For several ranks: ampfx run torchrun --nproc-per-node 2 train.py\nThe exit code is the script's."
    return parser


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], object]]:
    """Tells of each stage on stderr, where the model's own prints go too."""
    log = Console(stderr=True)
    with contextlib.redirect_stdout(sys.stderr), no_progress():
        if log.is_terminal:
            with log.status("") as status:
                yield status.update
        else:
            yield lambda stage: print(f"ampfx: {stage}", file=sys.stderr, flush=True)


def _sample(options: argparse.Namespace, tell: Callable[[str], object]) -> Sample:
    """Slips are found before the long work."""
    parse_level("O1" if options.level is None else options.level)
    parse_dtype(options.dtype, torch.device(options.device))
    for path in filter(None, (options.html, options.json)):
        if path.is_dir() or not path.parent.is_dir():
            raise ArgumentError(f"A report is written to a file in a folder that exists, but got {path}. Name another.")
    factory = _factory.find_factory(options.model)
    tell("building the model")
    return _factory.build(options.model, factory, options.device)


def _show(report: Report, options: argparse.Namespace) -> None:
    if options.html is not None:
        report.to_html(options.html)
    if str(options.json) == "-":
        print(report.to_json())
        return
    if options.json is not None:
        report.to_json(options.json)
    _print(report)


def _print(report: Printable) -> None:
    console = Console()
    if console.is_terminal and console.width >= report._width():
        console.print(report)
    else:
        print(str(report).encode(console.encoding, "backslashreplace").decode(console.encoding))


def _explain(options: argparse.Namespace) -> int:
    with _progress() as tell:
        parse_share(options.activation_memory)
        sample = _sample(options, tell)
        names = "dtype", "keep_fp32", "lazy_logits", "activation_memory", "fp8", "skip_padding"
        given = {name: getattr(options, name) for name in names}
        model, _ = ampfx.transform(
            sample.model, options.level, master_weights=False if options.half_weights else None, **given
        )
        tell("capturing")
        plan = explain_call(model, lambda: sample.call(model))
    _show(plan, options)
    return 0


def _diagnose(options: argparse.Namespace) -> int:
    with _progress() as tell:
        parse_tolerance(options.tolerance)
        sample = _sample(options, tell)
        if sample.loss is None:
            with (
                state_kept(sample.model, weights=False),
                contextlib.suppress(Exception),
            ):  # The diagnosis meets it again.
                sample.loss = own_loss if own_loss(sample.call(sample.model)) is not None else None  # type: ignore[assignment]
        if options.keep_fp32 or options.fp8:
            _add_options(sample.model, options)
        report = diagnose_call(
            sample.model,
            sample.call,
            sample.loss,
            options.level,
            options.dtype,
            options.tolerance,
            inputs=sample.inputs,
            tell=tell,
        )
    _show(report, options)
    return _FOUND if report.first_nonfinite or report.first_inaccurate else 0


def _add_options(model: torch.nn.Module, options: argparse.Namespace) -> None:
    """A model that the factory has transformed keeps its other options."""
    state, own = state_of(model), options_of(model)
    level, dtype = ("O1", None) if state is None else (state.model.options.level, state.model.options.dtype)
    keep_fp32 = [*map(glob.escape, own.pop("keep_fp32", [])), *options.keep_fp32]
    own["fp8"] = options.fp8 or own.get("fp8")
    ampfx.transform(model, level, dtype=options.dtype or dtype, keep_fp32=keep_fp32, **own)


def _tune(options: argparse.Namespace) -> int:
    check_limits(options.max_memory, options.seconds)
    dtype = options.dtype and parse_dtype(options.dtype, torch.device(options.device))
    with contextlib.redirect_stdout(sys.stderr):
        sample = _factory.build(options.model, _factory.find_factory(options.model), options.device)
        max_memory = options.max_memory and options.max_memory * 2**30
        found = tune_sample(sample, max_memory, options.lossy, options.seconds, dtype)
    _print(found)
    return 0


def _run_bench(options: argparse.Namespace) -> int:
    return _bench.bench({options.model: _factory.find_factory(options.model)}, options, _variants.QUICK)


def _env(options: argparse.Namespace) -> int:
    print("\n".join(environment()))
    return 0


def check_device(options: argparse.Namespace) -> None:
    if getattr(options, "device", "") == "cuda" and not torch.cuda.is_available():
        raise ArgumentError("--device cuda needs a GPU, but torch finds none. Use --device cpu.")


def _describe(error: Exception) -> str:
    if isinstance(error, AmpfxError):
        return str(error)
    frames = [Source(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    place = users_line(frame for frame in reversed(frames) if not frame.file.startswith("<"))
    if isinstance(error, SyntaxError) and error.filename:
        place = Source(error.filename, error.lineno or 0)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} at {place} ({place.text}): {first_line}. --traceback shows the rest."


def _parse(words: list[str]) -> argparse.Namespace:
    """All after `run` is the script's. So is the rank that torch.distributed.launch puts first."""
    rank = [words.pop(0)] if words and words[0].startswith(("--local-rank=", "--local_rank=")) else []
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        return _parser().parse_args(["run"], argparse.Namespace(words=[*words[1:], *rank]))
    return _parser().parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        check_device(options)
        return int(options.run(options))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As after `| head`. Python would report it again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if getattr(options, "traceback", False):
            traceback.print_exc()
        print(f"ampfx: error: {as_text(_describe(error)).plain}", file=sys.stderr)
        return _SLIP if isinstance(error, AmpfxError) else _RAISED
