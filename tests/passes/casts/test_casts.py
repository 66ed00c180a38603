"""Planning, inserting and removing casts: a program, and the graph that it becomes."""

import pytest
import torch
import torch.nn.functional as F
from kit import Net, linear
from torch import nn

import ampfx

pytestmark = pytest.mark.each_device

NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def rewritten(forward, level="O2", **options):
    """The graph's calls in order, with each cast as its dtype. Except at O1 the weights are half, and need none."""
    model = Net(forward, a=linear(), b=linear(), norm=nn.BatchNorm1d(4))
    options = {"master_weights": level == "O1", **options}
    (graph,) = ampfx.explain(ampfx.transform(model, level, **options)[0], torch.randn(4, 4)).graphs
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    return " ".join(
        NAMES[node.args[1]] if node.target == "to" else getattr(node.target, "__name__", node.target) for node in calls
    )


def test_a_cast_sits_at_the_op_that_needs_it():
    def forward(m, x):
        return m.b(m.a(x).relu()).exp()

    assert rewritten(forward) == "bf16 linear relu linear fp32 exp"
    assert rewritten(forward, master_weights=True) == rewritten(forward, "O1")
    assert rewritten(forward, "O1") == "bf16 bf16 bf16 linear relu bf16 bf16 linear fp32 exp"
    assert rewritten(forward, "O3") == "bf16 linear relu linear exp"
    assert rewritten(forward, "O0") == "linear relu linear exp"


def test_batchnorm_gets_no_cast():
    assert rewritten(lambda m, x: m.b(m.norm(m.a(x)))) == "bf16 linear add_ batch_norm linear"


def test_bf16_needs_fewer_denials_than_fp16():
    def forward(m, x):
        return m.b(m.a(x).pow(2).softmax(-1))

    assert rewritten(forward) == "bf16 linear pow softmax linear"
    assert rewritten(forward, dtype="fp16") == "fp16 linear fp32 pow softmax fp16 linear"


def test_mixed_inputs_are_promoted_and_a_write_takes_its_destinations_dtype():
    assert rewritten(lambda m, x: torch.lerp(m.a(x), x, 0.5)) == "bf16 linear fp32 lerp"
    assert rewritten(lambda m, x: m.a(x).lerp_(x * 2, 0.5)) == "bf16 linear mul bf16 lerp_"


def test_an_op_in_no_list_runs_in_fp32():
    assert rewritten(lambda m, x: m.a(x).lgamma()) == "bf16 linear fp32 lgamma"


@pytest.mark.parametrize(
    ("forward", "before", "after"),
    [
        (lambda m, x: (m.a(x), m.b(x)), "bf16 linear bf16 linear", "bf16 linear linear"),
        (lambda m, x: m.a(x) + x, "bf16 linear fp32 add", "bf16 linear add"),
        (lambda m, x: m.b(m.a(x).float()), "bf16 linear float bf16 linear", "bf16 linear linear"),
    ],
    ids=["shared", "promoted by torch", "there and back"],
)
def test_needless_casts_are_removed(forward, before, after):
    assert rewritten(forward, disable_passes=["remove_casts"]) == before
    assert rewritten(forward) == after


def test_a_cast_is_not_shared_across_a_write_or_a_change_of_grad_mode():
    def write(m, x):
        x = x.clone()
        first = m.a(x)
        x[0].mul_(2)
        return first, m.a(x)

    def no_grad(m, x):
        with torch.no_grad():
            first = m.a(x)
        return first, m.a(x)

    assert rewritten(write).count("bf16") == rewritten(no_grad).count("bf16") == 2


@pytest.mark.parametrize("write", [nn.LeakyReLU(inplace=True), nn.Dropout(inplace=True), nn.init.zeros_])
def test_a_write_without_an_underscore_or_a_keyword_is_still_a_write(write):
    def forward(m, x):
        x = x.clone()
        first = m.a(x)
        write(x)
        return first, m.a(x)

    assert rewritten(forward).count("bf16") == 2


def test_only_rows_that_are_read_many_times_are_looked_up_in_fp32():
    few, many = torch.tensor([0, 1, 2]), torch.zeros(40, dtype=torch.long)
    assert rewritten(lambda m, x: m.a(x)[few].index_select(0, few)) == "bf16 linear getitem index_select"
    assert rewritten(lambda m, x: m.a(x)[many]) == "bf16 linear fp32 getitem bf16"
    assert rewritten(lambda m, x: m.a(x).index_select(0, many)) == "bf16 linear fp32 index_select bf16"


def test_a_cast_to_half_is_shared_by_four_gradients_at_most():
    graph = rewritten(lambda m, x: [F.linear(x, m.a.weight) for _ in range(9)], "O1")
    assert graph.count("bf16") == 1 + 3


def test_x_dtype_folds_to_the_true_dtype():
    def forward(m, x):
        h = m.a(x)
        return h.masked_fill(x > 0, torch.finfo(h.dtype).min), h.dtype

    out, dtype = ampfx.transform(Net(forward, a=linear()), dtype="fp16")[0](torch.ones(4))
    assert (out.tolist(), dtype) == ([-65504] * 4, torch.float16)


def test_an_op_that_feeds_a_cond_gets_its_casts():
    graph = rewritten(lambda m, x: torch.cond(x.sum() > 0, torch.neg, torch.abs, (m.a(x),)), "O1")
    assert "bf16 bf16 bf16 linear cond" in graph
