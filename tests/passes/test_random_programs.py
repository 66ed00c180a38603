"""Random small programs with views, casts and in-place writes, against fp32.

The numbers are small whole ones, which both half types hold exactly. So any difference is a wrong alias, a stale cast
or a lost write, and not rounding.
"""

import copy

import pytest
import torch
from kit import MODES, Net, grads
from torch import nn

import ampfx

hypothesis = pytest.importorskip("hypothesis")
from hypothesis import strategies as st  # noqa: E402

pytestmark = pytest.mark.each_device
LARGEST = 128

# Each makes or changes 4 x 4 tensors. `a` and `b` are earlier values, and `n` is the new one.
STATEMENTS = [
    "{n} = m.a({a})", "{n} = {a} @ m.w", "{n} = m.w.t() @ {a}", "{n} = {a} + {b}", "{n} = {a} - x", "{n} = {a}.relu()",
    "{n} = torch.where(x > 0, {a}, {b})", "{n} = torch.cat([{a}[:1], {b}[1:]])", "{n} = {a}.sum(0).expand(4, 4) + 0",
    "{n} = {a}.t()", "{n} = {a}[:]", "{n} = {a}.unsqueeze(0)[0]", "{n} = {a}.detach()", "{n} = {a}.clone()",
    "{n} = {a}.contiguous()", "{n} = {a}.chunk(1)[0]", "{n} = torch.nn.functional.dropout({a}, 0.5, False)",
    "{n} = {a}[torch.tensor([1, 1, 0, 3])]", "{n} = torch.zeros_like({a})", "{n} = x.clone()",
    "{n} = {a}; {n} += {b} + 0", "{n} = {a}.mul_(-1)", "{n} = {a}.relu_()", "{n} = {a}; {n}[0] = {b}[1] + 0",
    "{n} = {a}; {n}[1].add_(1)", "{n} = {a}.masked_fill_(x > 0, 2.0)", "{n} = {a}.copy_({b} + 0)",
    "{n} = {a}.index_add_(0, torch.tensor([0, 0]), {b}[:2] + 0)", "{n} = {a}.addmm_({b} + 0, m.w)",
    "{n} = {a}; {n}[x > 0] = 1.0", "{n} = {a}.clamp_(max=3.0)",
    "{n} = torch.nn.functional.hardtanh({a}, -1.0, 1.0, True)", "{n} = torch.nn.init.constant_({a}.detach(), 1.0)",
    "{n} = torch.as_tensor({a} + 0)", "{n} = ({a} + 0).type(torch.FloatTensor)",
    "with torch.no_grad(): {n} = m.a({a})",
]  # fmt: skip
# In fp32 these return their input itself. Only a pass can see that a later write must reach both.
ALIASING_CASTS = ["{n} = {a}.float()", "{n} = {a}.to({b}.dtype)", "{n} = {a}.type_as({b})"]


def programs(statements):
    return st.lists(
        st.tuples(st.sampled_from(statements), st.integers(0, 3), st.integers(0, 20)), min_size=4, max_size=10
    )


def build(program):
    lines = ["def forward(m, x):", "v0 = m.a(x)"]
    for count, (statement, back, other) in enumerate(program, 1):
        lines.append(statement.format(n=f"v{count}", a=f"v{max(0, count - 1 - back)}", b=f"v{other % count}"))
    lines.append(f"return [{', '.join(f'v{at}' for at in range(len(program) + 1))}]")
    names = {"torch": torch}
    exec(source := "\n    ".join(lines), names)
    hypothesis.note(source)
    generator = torch.Generator(torch.empty(0).device).manual_seed(0)
    model = Net(names["forward"], a=nn.Linear(4, 4), w=nn.Parameter(torch.empty(4, 4)))
    for param in model.parameters():
        param.data = torch.randint(-1, 2, param.shape, generator=generator).float()
    return model, torch.randint(-1, 2, (4, 4), generator=generator).float()


def run(model, x, backward):
    values = model(x)
    backward(torch.stack([value[at % 4, 0] for at, value in enumerate(values)]).sum())
    return torch.stack(values).detach(), grads(model)


def check(program, mode, capture):
    plain, x = build(program)
    scaler = ampfx.Scaler(init_scale=2)
    model, _ = ampfx.transform(copy.deepcopy(plain), mode[0], dtype=mode[1], capture=capture, scaler=scaler)
    try:
        want = run(plain, x, torch.Tensor.backward)
    except RuntimeError:  # It overwrites something that backward needs.
        hypothesis.reject()
    hypothesis.assume(max(want[0].abs().max(), want[1].abs().max()) <= LARGEST)
    torch.testing.assert_close(run(model, x, scaler.backward), want, rtol=0, atol=0)


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@seeded(120)
@hypothesis.given(programs(STATEMENTS + ALIASING_CASTS), st.sampled_from(MODES))
def test_in_graphs(program, mode):
    check(program, mode, capture=True)


@seeded(500)
@hypothesis.given(programs(STATEMENTS), st.sampled_from(MODES))
def test_in_the_scope(program, mode):
    check(program, mode, capture=False)
