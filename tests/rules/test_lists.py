"""The op lists against torch's CUDA autocast, whose rules fake CUDA tensors show without a GPU."""

import collections
import operator
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, F32
from torch._subclasses.fake_tensor import FakeTensorMode

from ampfx.capture._eager_rules import EagerRules
from ampfx.rules import _lists
from ampfx.rules._catalog import DENY_FP16_REASONS, DENY_REASONS, KINDS, Kind, _find, op_of
from ampfx.rules._marks import Feeds
from ampfx.rules._policy import Policy

# Where ampfx's fp16 rule is not CUDA autocast's, and why.
DIFFERENCES = {
    "prelu": "elementwise, so half gains nothing; it promotes, and its slopes keep their bits at O1",
    "atan2": "its gradient divides by a sum of squares, which leaves fp16's range",
    "bilinear": "a matmul like linear, which autocast only promotes",
    "tensordot": "a matmul, which autocast only promotes",
    "dot": "one long reduction that no matrix unit speeds up, so it runs in fp32 where autocast promotes",
    "vdot": "as dot",
    "grid_sampler": "half coordinates miss pixels, and its gradient is summed with atomics in the input's dtype",
    "scatter_add": "it sums many values into one place, in its destination's dtype",
    "binary_cross_entropy": "autocast refuses it; ampfx runs it, and the sigmoid ahead of it, in fp32",
    "_thnn_fused_lstm_cell": "internal to lstm_cell, which is allowed; a direct call is in no list, so fp32",
    "_thnn_fused_gru_cell": "internal to gru_cell, likewise",
    "_scaled_dot_product_flash_attention": "internal to scaled_dot_product_attention, likewise",
    "cudnn_convolution": "internal to the convolutions, likewise",
    "cudnn_convolution_transpose": "internal to the convolutions, likewise",
    "_cudnn_rnn": "internal to lstm, gru and rnn, likewise",
    "miopen_rnn": "internal to lstm, gru and rnn, likewise",
}


def autocast_rules():
    """Each op that CUDA autocast has a rule for, by the dispatcher, with the rule, by torch's own header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    rules = {}
    for macro, rule in {
        "LOWER_PRECISION_FP": "half",
        "FP32": "fp32",
        "FP32_SET_OPT_DTYPE": "fp32",
        "PROMOTE": "promote",
    }.items():
        body = re.search(rf"#define AT_FORALL_{macro}\(_\)((?:.*\\\n)*.*)", header)[1]
        rules |= dict.fromkeys(re.findall(r"_\((\w+)", body), rule)
    rules |= {"norm": "fp32", "binary_cross_entropy": "refused", "_cudnn_rnn": "half", "miopen_rnn": "half"}
    rules |= {"cudnn_convolution": "half", "cudnn_convolution_transpose": "half"}
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    rules |= {"linalg_matrix_sqrth": "fp32"}  # These last are registered outside the header.
    return {name: rules[name] for name in {op[6:].partition(".")[0] for op in registered if op.startswith("aten::")}}


def our_rule(name):
    op = op_of(getattr(torch.ops.aten, name))
    if op.kind in (Kind.DENY, Kind.UNLISTED) or op.name in DENY_FP16_REASONS:
        return "fp32"
    return {Kind.ALLOW: "half", Kind.PROMOTE: "promote"}.get(op.kind, op.kind.value)


def test_every_difference_from_cuda_autocast_has_its_reason():
    rules = autocast_rules()
    assert len(rules) > 90
    assert {name for name, rule in rules.items() if our_rule(name) != rule} == DIFFERENCES.keys() & rules.keys()
    assert len(DIFFERENCES.keys() - rules.keys()) <= 4, "only cuDNN's and MIOpen's ops depend on the build"


def test_ops_that_only_ampfx_allows_are_composites_of_allowed_ops():
    """Autocast reaches the matmuls inside these; ampfx sees the whole call."""
    composites = {
        "inner",
        "multi_head_attention_forward",
        "lstm",
        "gru",
        "rnn_tanh",
        "rnn_relu",
        "grouped_mm",
        "_grouped_mm",
    }
    assert _lists.ALLOW - autocast_rules().keys() == composites


CALLS = {
    "linear": lambda x, w: F.linear(x, w),
    "matmul": lambda x, w: x @ w,
    "einsum": lambda x, w: torch.einsum("ij,jk->ik", x, w),
    "addmm": lambda x, w: torch.addmm(w, x, w),
    "softmax": lambda x, w: torch.softmax(x, -1),
    "log_softmax": lambda x, w: F.log_softmax(x, -1),
    "exp": lambda x, w: torch.exp(x),
    "pow": lambda x, w: torch.pow(x, 2),
    "rsqrt": lambda x, w: torch.rsqrt(x),
    "sum": lambda x, w: torch.sum(x),
    "cumsum": lambda x, w: torch.cumsum(x, 0),
    "layer_norm": lambda x, w: F.layer_norm(x, (4,)),
    "mse_loss": lambda x, w: F.mse_loss(x, w),
    "relu": lambda x, w: torch.relu(x),
    "gelu": lambda x, w: F.gelu(x),
    "add": lambda x, w: torch.add(x, w),
    "cat": lambda x, w: torch.cat([x, w]),
    "addcmul": lambda x, w: torch.addcmul(x, x, w),
}


class Dtypes(torch.overrides.TorchFunctionMode):
    def __init__(self, half):
        super().__init__()
        self.policy, self.rules = Policy(half), EagerRules(Feeds(), in_graph=True)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        call = op_of(func), func, args, kwargs or {}
        return self.rules.run(self.policy, self.rules.decide(self.policy, *call), *call)


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_results_have_the_dtype_that_cuda_autocast_gives(name, half):
    operands = torch.ones(4, 4, dtype=half), torch.nn.Parameter(torch.ones(4, 4))
    with Dtypes(half):
        ours = CALLS[name](*operands).dtype
    before = torch.get_autocast_dtype("cuda")
    with FakeTensorMode():
        x, w = torch.empty(4, 4, dtype=half, device="cuda"), torch.empty(4, 4, device="cuda")
        try:
            torch.set_autocast_enabled("cuda", True)
            torch.set_autocast_dtype("cuda", half)
            theirs = CALLS[name](x, w).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)
    if half is BF16 and name in DENY_FP16_REASONS:
        assert (ours, theirs) == (BF16, F32), "bf16 has fp32's range, and so needs no denial here"
    else:
        assert ours is theirs


def test_every_callable_that_reaches_the_scope_has_an_entry():
    functions = [function for group in torch.overrides.get_overridable_functions().values() for function in group]
    assert {op_of(function).kind for function in functions} == set(Kind) - {Kind.OPAQUE}
    # Some builtins of different names compare equal, and so share a place in the cache.
    assert all(op_of.__wrapped__(function).kind is op_of(function).kind for function in functions)


def test_torchscripts_builtins_are_no_ops():
    assert {op_of(function).kind for function in (torch.device, torch.Tensor.cpu, torch.Tensor.tolist)} == {Kind.INERT}


def test_no_op_is_in_two_lists():
    lists = [_lists.ALLOW, *_lists.DENY.values(), _lists.FOLLOW | DENY_FP16_REASONS.keys(), _lists.PROMOTE]
    lists += [_lists.BATCHNORM, _lists.LOOKUP, _lists.CAST, _lists.FACTORY, _lists.INERT]
    assert [
        name for name, count in collections.Counter(name for names in lists for name in names).items() if count > 1
    ] == []


def test_every_listed_name_is_an_op_of_torchs():
    operators_and_properties = {"getitem", "setitem", "data", "is_leaf", "requires_grad", "grad", "__array__", "T", "H"}
    operators_and_properties.add("_get_data_attr")  # What Dynamo writes for `.data`.
    names = (KINDS.keys() | DENY_REASONS.keys() | set(_lists.ALIASES.values())) - operators_and_properties
    assert {name for name in names if _find(name) is None and _find(name + "_") is None} == set()


@pytest.mark.parametrize(
    ("spellings", "name", "in_place"),
    [
        (
            (
                torch.matmul,
                torch.Tensor.matmul,
                torch.Tensor.__rmatmul__,
                torch.linalg.matmul,
                torch.ops.aten.matmul.default,
            ),
            "matmul",
            False,
        ),
        (
            (torch.div, torch.true_divide, torch.Tensor.__truediv__, torch.Tensor.__rtruediv__, operator.truediv),
            "div",
            False,
        ),
        ((torch.Tensor.add_, torch.Tensor.__iadd__, torch.ops.aten.add_.Tensor, operator.iadd), "add", True),
        ((F.softmax, torch.softmax, torch.special.softmax, torch.ops.aten._softmax), "softmax", False),
    ],
)
def test_every_spelling_of_an_op_has_one_entry(spellings, name, in_place):
    assert {(op_of(function).name, op_of(function).in_place) for function in spellings} == {(name, in_place)}
