"""What only the CPU kernels must do: vectorise, share torch's threads, and survive a fork."""

import multiprocessing
import platform
import re

import pytest
import torch
from kit import BF16, F16, F32

from ampfx.kernels.step import _samples
from ampfx.kernels.step._batches import Gradients, Mode, Rule

pytest.importorskip("numba")
from ampfx.kernels.runtime import _numba_jobs
from ampfx.kernels.step import _numba, _numba_programs


def squares(size=2_000_003):
    grads = [torch.arange(size).sin()]
    return _numba.unscale(Gradients(Mode.READ, grads, grads), torch.ones(())).item()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "aarch64", "arm64"), reason="needs a vector unit that LLVM uses"
)
@pytest.mark.parametrize(
    ("program", "variant", "instruction"),
    [
        ("unscale", (Mode.READ, BF16, BF16), "fadd"),
        ("unscale", (Mode.ADD, F16, F32), "fadd"),
        ("update", (Rule.ADAM, F32, F32), "fdiv"),
        ("update", (Rule.ADAM, BF16, BF16), "fdiv"),
        ("update", (Rule.ADAM, F16, F32), "fdiv"),
        ("update", (Rule.MOMENTUM, BF16, F32), "fmul"),
    ],
    ids=str,
)
def test_the_inner_loop_is_vectorised(program, variant, instruction, monkeypatch):
    cfunc = _numba_jobs.numba.cfunc  # Code from the disk cache cannot be inspected.
    monkeypatch.setattr(_numba_jobs.numba, "cfunc", lambda *args, cache=None, **options: cfunc(*args, **options))
    arguments = [_numba_jobs.kind_of(value) if isinstance(value, torch.dtype) else int(value) for value in variant]
    code = getattr(_numba_programs, program).__wrapped__(*arguments).inspect_llvm()
    assert re.search(rf"{instruction}[ a-z]* <\d+ x float>", code)


def test_it_runs_on_as_many_of_torchs_threads_as_torch_uses(threads, monkeypatch):
    openmp, teams = _numba_jobs._openmp(), []
    if openmp is None:
        pytest.skip("this torch has no OpenMP runtime")
    monkeypatch.setattr(_numba_jobs, "_openmp", lambda: lambda *args: (teams.append(args[2]), openmp(*args)))
    results = set()
    for count in (1, 2, 3):
        threads(count)
        results.add(squares())
    assert teams == [2, 3]
    assert len(results) == 1, "the sum depends on the number of threads"
    assert results.pop() == pytest.approx(1_000_001.5, rel=1e-5)


def test_without_openmp_it_uses_threads_of_its_own(threads, monkeypatch):
    want = squares()
    monkeypatch.setattr(_numba_jobs, "_openmp", lambda: None)
    threads(3)
    assert squares() == want


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return squares()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_it_works_in_and_after_a_forked_data_loader(threads):
    threads(2)
    want = squares()
    loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="fork", timeout=120)
    assert [(batch.item(), squares()) for batch in loader] == [(want, want)] * 2


def test_it_compiles_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise RuntimeError("cannot cache function: no locator available")

    monkeypatch.setattr("numba.core.ccallback.CFunc.enable_caching", refuse)
    monkeypatch.setattr(_numba_programs, "seed", _numba_programs.seed.__wrapped__)
    assert _samples.check(_numba, "seed", (), torch.device("cpu")) is None


def test_a_damaged_cache_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_numba_programs, "seed", _numba_programs.seed.__wrapped__)
    assert _samples.check(_numba, "seed", (), torch.device("cpu")) is None
    (entry,) = tmp_path.glob("*/*.nbc")
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    assert _samples.check(_numba, "seed", (), torch.device("cpu")) is None
    assert entry.stat().st_size > size // 2
