"""The examples and the benchmark, as a user runs them."""

import json

import pytest
import speed
import torch

pytest.importorskip("sklearn")
pytest.importorskip("transformers")
import digits_cnn
import finetune_distilgpt2 as finetune
import repair_flan_t5
import run as benchmark
import step

from ampfx.tuning import _measure as measure


@pytest.fixture(scope="module")
def fp32_accuracy():
    return digits_cnn.train(None).accuracy


@pytest.mark.parametrize(
    ("level", "dtype"),
    [("O1", "bf16"), pytest.param("O1", "fp16", marks=pytest.mark.slow), ("O2", "bf16"), ("O2", "fp16")],
)
def test_the_cnn_reaches_fp32s_accuracy(level, dtype, fp32_accuracy):
    result = digits_cnn.train(level, dtype)
    assert fp32_accuracy > 97
    assert result.accuracy >= fp32_accuracy - 1
    assert any(number > 50 for number in result.skipped) == (dtype == "fp16"), "fp16 must overflow along the way"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--save-memory"]], ids=str)
def test_distilgpt2_ends_within_1_percent_of_fp32(flags, capsys):
    plain, *mixed = finetune.main(["--levels", "O1", "O2", *flags])
    printed = capsys.readouterr().out
    assert plain.held_out_loss < 0.95 * float(printed.partition("held-out loss ")[2].split()[0])
    assert [result.held_out_loss for result in mixed] == pytest.approx([plain.held_out_loss] * 2, rel=0.01)
    assert "ampfx plan: O2" in printed
    assert "reference kernel" not in printed


@pytest.mark.parametrize(
    ("encoding", "option"), [("utf-8", None), ("utf-8-sig", None), ("utf-16", None), ("cp1252", "cp1252")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_users_text_is_read_as_it_was_typed(encoding, option, newline, tmp_path):
    (tmp_path / "text").write_bytes(f"caf\xe9{newline}two".encode(encoding))
    assert finetune.read_text(tmp_path / "text", option) == "caf\xe9\ntwo"


@pytest.mark.parametrize(
    ("data", "message"), [(None, "Cannot read"), (b"caf\xe9 ", "at byte 3.*--encoding"), (b"a\0b\0", "utf-16-le")]
)
def test_a_text_that_cannot_be_read_says_why(data, message, tmp_path):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        finetune.main([str(tmp_path / "text")])


def test_held_out_text_is_not_trained_on_and_a_short_text_is_refused():
    train, held_out = finetune.make_batches(list(range(2560)), steps=50)
    assert train.max() < held_out.min()
    with pytest.raises(SystemExit, match="at least 2,560 tokens, but it has 9"):
        finetune.make_batches(list(range(9)), steps=2)


FACTORY = """
import torch
def build():
    x = torch.randn(4, 256)
    layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(8))
    return layers, lambda model: sum(layer(x).square().mean() for layer in model)
def wrong():
    return torch.nn.Linear(2, 2)
"""


def test_the_benchmark_on_a_users_own_model(tmp_path, capsys):
    (tmp_path / "[bold]$x.py").write_text(FACTORY)
    name, variants = f"{tmp_path}/[bold]$x.py:build", ["fp32", "autocast", "O0", "O1", "O2", "O3"]
    assert (
        benchmark.main([name, "--variants", *variants, "--rounds", "3", "--device", "cpu", "--out", str(tmp_path)]) == 0
    )
    results = json.loads((tmp_path / "results.json").read_text())["workloads"][name]
    assert list(results) == variants
    assert [results[variant]["gradient_error"] for variant in ("fp32", "O0")] == [0, 0]
    assert 0 < results["O2"]["gradient_error"] < 0.01
    assert results["autocast"]["speedup"] == {"median": 1, "q1": 1, "q3": 1}
    # For each weight: 4 + 4 + 8 bytes of weight, gradient and Adam in fp32, and 2 + 2 + 8 at O3.
    # On some CPUs torch's bf16 matmul also takes an fp32 copy of one layer's gradient, which is why there are eight.
    fp32, o2, o3 = (results[variant]["peak_bytes"] / 257 / 256 / 8 for variant in ("fp32", "O2", "O3"))
    assert (round(fp32), round(o2)) == (16, 16)
    assert 12 <= o3 < 13.5
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "[bold]$x" in "".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bret", "one of mlp"),
        ("none.py:build", "does not exist"),
        ("no.such:build", "cannot be imported"),
        ("{}:missing", "no function"),
        ("{}:wrong", r"must return \(model, loss\)"),
    ],
)
def test_the_benchmark_explains_a_bad_workload(name, message, tmp_path):
    (tmp_path / "own.py").write_text(FACTORY)
    with pytest.raises(SystemExit, match=message):
        benchmark.main([name.format(tmp_path / "own.py"), "--out", str(tmp_path)])


def test_variants_take_turns_and_transient_memory_is_counted():
    order = []
    measure.interleave({name: lambda name=name: order.append(name) for name in "abc"}, 3, "cpu", lambda: None)
    assert "".join(order) == "abcbcacab"
    assert measure.transient_bytes(lambda: [torch.empty(1000).shape for _ in range(3)], "cpu") == 4000


def test_the_full_size_workloads_have_their_sizes():
    with torch.device("meta"):
        models = [benchmark.find_factory(name, speed.BUILT_IN)()[0] for name in speed.WORKLOADS]
    assert [round(sum(p.numel() for p in model.parameters()) / 1e6) for model in models] == [
        124,
        110,
        483,
        483,
        606,
        26,
        87,
    ]


def test_a_pass_can_be_timed_on_its_own(tmp_path):
    arguments = ["tiny", "--variants", "autocast", "--without", "remove_casts", "--rounds", "2", "--out", str(tmp_path)]
    assert benchmark.main(arguments) == 0
    results = json.loads((tmp_path / "results.json").read_text())["workloads"]["tiny"]
    assert list(results) == ["autocast", "O2", "O2 without remove_casts"]
    assert results["O2 without remove_casts"]["slowdown"]["median"] > 0


def test_the_step_benchmark_runs():
    assert set(step.measure_step(3, 100, "cpu", 2)) == {"torch", "ampfx", "floor", "speedup"}


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_flan_t5_is_repaired_and_fine_tunes(level, capsys):
    result = repair_flan_t5.main(["--level", level])
    assert "torch.autocast in fp16: nan" in capsys.readouterr().out
    assert result.repaired_loss == pytest.approx(result.fp32_loss, abs=0.05)
    assert result.half_share >= 0.8
    assert result.tuned_loss < result.fp32_loss / 2


@pytest.mark.slow
def test_trls_loss_curve_is_the_same_without_padding():
    curves = pytest.importorskip("trl_skip_padding").main(["--steps", "6"])
    assert curves["O2, skip_padding"] == pytest.approx(curves["fp32"], rel=0.005)
