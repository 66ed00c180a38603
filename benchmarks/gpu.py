"""Test and time ampfx on a real GPU, within nine minutes and without a download.

    python benchmarks/gpu.py
    python tests/null_gpu benchmarks/gpu.py --small      # a rehearsal, whose times mean nothing

It runs the CUDA tests, times each Triton kernel, and times the full-size workloads beside the best peer,
and FP8 beside bf16. Each part has a process of its own, and gpu.json and gpu.md are written again after every result,
so a crash or a lack of time costs only that part. The workloads are sized for 80 GB.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT)]  # The second, for a checkout that is not installed.
from gpu_report import Report  # noqa: E402
from null_gpu import launch  # noqa: E402

WORKLOADS = ("gpt2", "llama", "bert", "resnet", "wide")
SMALL_WORKLOADS = ("tiny",)
SMALL_TESTS = ("tests/optim/test_step_on_gpu.py", "-k", "through_triton")
_RESULT = "RESULT "
_SPARE_SECONDS = 10  # To stop the last process, and to write the files.
_TESTS_SHARE, _KERNELS_SHARE = 0.35, 0.15  # Of the time that is left when they start.


def job(name: str, workload: str, small: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows that one part gives. This runs in the part's own process."""
    import peers
    import speed
    import torch

    from ampfx.cli import _bench
    from ampfx.kernels.layers.linear._fp8 import RECIPES

    if name == "machine":
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no GPU")
        yield "machine", {**_bench.describe_machine("cuda"), "triton": __import__("triton").__version__}
    elif name == "kernels":
        import kernel_times

        yield from kernel_times.measure_kernels(kernel_times.SMALL if small else kernel_times.FULL)
    else:
        dtype = torch.float16 if small or not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        sample, variants = speed.build(workload), [peers.TUNED, "O2 with lazy_logits", "O2-compiled with lazy_logits"]
        if workload.endswith("wide"):
            variants = [peers.TUNED, "O2-compiled", *(f"O2-compiled with fp8={each}" for each in RECIPES)]
        if name == "compile":
            for variant in (each for each in variants if "compiled" in each or each == peers.TUNED):
                peers.make(variant, sample.model, sample.training_loss, "cuda", dtype).backward()
            return
        for variant, figures in speed.timed(sample, variants, dtype, 1 if small else 11).items():
            yield f"{workload}, {variant}", figures


class Runner:
    """Starts the parts, stops them in time, and records what they give."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.report = options, Report(options.out, is_rehearsal=launch.is_loaded())
        self._deadline = time.monotonic() + 60 * options.minutes - _SPARE_SECONDS

    def share_of_time(self, share: float) -> float:
        """The moment at which this share of the time that is left will have passed."""
        return time.monotonic() + share * (self._deadline - time.monotonic())

    def _run(self, label: str, arguments: list[str], deadline: float) -> tuple[str, str | None]:
        """A process's output, and what went wrong, if anything did."""
        log = self.options.out / (re.sub(r"\W+", "_", label) + ".log")
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
        print(f"{label} ...", file=sys.stderr)
        with log.open("w") as file:
            command = [sys.executable, "-u", *arguments]
            process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=ROOT, env=environment, start_new_session=True
            )
            try:
                code = process.wait(max(0, deadline - time.monotonic()))
                failure = f"it ended with code {code}; see {log.name}" if code else None
            except subprocess.TimeoutExpired:
                failure = "it ran out of time"
            finally:  # With Inductor's workers, and also after Ctrl-C.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return log.read_text(errors="replace"), failure

    def part(self, section: str | None, name: str, deadline: float, workload: str = "") -> bool:
        """Run a `job`, and give whether it succeeded. Without a section, its rows are not recorded."""
        script = [str(ROOT / "tests/null_gpu")] * launch.is_loaded() + [str(Path(__file__).resolve())]
        label = f"{name} {workload}".strip()
        output, failure = self._run(
            label, [*script, "--job", name, workload, *["--small"] * self.options.small], deadline
        )
        rows = [json.loads(line.removeprefix(_RESULT)) for line in output.splitlines() if line.startswith(_RESULT)]
        if section is not None:
            self.report.add(section, dict(rows) | ({workload or name: {"error": failure}} if failure else {}))
        return failure is None

    def tests(self, shard: int, shards: int, deadline: float) -> None:
        arguments = "-m", "pytest", "--device", "cuda", "--require-device", "-q", "-p", "no:cacheprovider"
        chosen = *(SMALL_TESTS if self.options.small else ()), "--shard", f"{shard}/{shards}"
        output, failure = self._run(f"tests {shard}", [*arguments, "--verbosity=1", *chosen], deadline)
        # From each test's own line, which is there even if the process never reached its summary.
        outcomes = re.findall(r"^(\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED)\b", output, re.MULTILINE)
        row: dict[str, Any] = {
            kind.lower(): sum(outcome == kind for _, outcome in outcomes) for kind in ("PASSED", "SKIPPED")
        }
        failed = [test for test, outcome in outcomes if outcome in ("FAILED", "ERROR")]
        row |= {"failed": len(failed), **({"error": " ".join([failure, *failed])} if failure else {})}
        self.report.add("tests", {f"shard {shard} of {shards}": row})

    def everything(self) -> None:
        if not self.part("machine", "machine", self.share_of_time(0.2)):
            raise SystemExit("This needs a GPU, torch with CUDA, and Triton. For a rehearsal without, see --help.")
        workloads = self.options.workloads or (SMALL_WORKLOADS if self.options.small else WORKLOADS)
        shards = 1 if self.options.small else max(1, min(12, len(os.sched_getaffinity(0)) - len(workloads)))
        deadline = self.share_of_time(_TESTS_SHARE)
        # Nothing is timed yet, so Inductor may fill its cache beside the tests.
        with ThreadPoolExecutor(shards + len(workloads)) as pool:
            running = [pool.submit(self.tests, shard + 1, shards, deadline) for shard in range(shards)]
            running += [pool.submit(self.part, None, "compile", deadline, workload) for workload in workloads]
        for each in running:
            each.result()
        self.part("kernels", "kernels", self.share_of_time(_KERNELS_SHARE))
        for at, workload in enumerate(workloads):  # One may take twice its share, but leaves some to the others.
            self.part("workloads", "time", self.share_of_time(2 / (len(workloads) - at + 1)), workload)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="as for benchmarks/speed.py")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="a folder for results and logs")
    parser.add_argument("--minutes", type=float, default=9, help="the time in which it ends (default: 9)")
    parser.add_argument("--small", action="store_true", help="tiny sizes and a few tests, for a rehearsal")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        for row in job(*options.job, options.small):
            print(f"\n{_RESULT}{json.dumps(row)}", flush=True)
        os._exit(0)  # Python can abort if it shuts down while autograd's thread still frees the last backward.
    if not options.minutes >= 1:
        parser.error(f"--minutes must be at least 1, but got {options.minutes}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be made, but {options.out} is not: {error.strerror}")
    runner = Runner(options)
    runner.everything()
    print(runner.report.markdown())
    print(f"Wrote gpu.json and gpu.md in {options.out}")
    return int(runner.report.has_errors)


if __name__ == "__main__":
    sys.exit(main())
