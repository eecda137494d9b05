"""`memory_budget="auto"`, on a stand-in for the free memory. `tests/gpu/test_memory_gpu.py` has the real one."""

import pytest
import torch

import loss_head
from free_memory import pretending
from harness import compare, head, pair, same_bits
from loss_head._common.options import Options, Sharding, Transform
from loss_head._common.records import Inputs
from loss_head._engine import auto_budget, jsd_plan, plan

GIB = 2**30
RL = Options(Sharding(151936, 151936), Transform(), "auto", -100, (), weight_grad=True, width=2048, itemsize=2)
JSD = RL._replace(beta=0.5)


@pytest.fixture
def chosen(monkeypatch):
    """The budget for a call of real size, or None for the default. `asked` lists the questions to the device."""

    def choose(options, tokens, free, fits=True):
        monkeypatch.setattr(auto_budget, "_may_vary", lambda _: True)
        monkeypatch.setattr(auto_budget, "_allocatable", lambda _: (choose.asked.append("free"), free)[1])
        monkeypatch.setattr(auto_budget, "_can_allocate", lambda sizes, _: (choose.asked.append(sizes), fits)[1])
        operands = (torch.empty(rows, options.width, device="meta") for rows in (tokens, options.sharding.vocab))
        return auto_budget.auto_budget(options, Inputs(*operands), jsd_plan if options.beta else plan)

    choose.asked = []
    return choose


@pytest.mark.parametrize("options", [RL, RL._replace(reduction="sum"), JSD, JSD._replace(reduction="sum")])
@pytest.mark.parametrize("tokens", [12345, 32768])
def test_with_room_it_keeps_everything(chosen, options, tokens):
    options = options._replace(budget=chosen(options, tokens, 70 * GIB))
    made = jsd_plan.choose_plan(options, tokens) if options.beta else plan.choose_plan(options, tokens, tokens, 132)
    assert (made.strategy, made.rows, made.cols) == (plan.Strategy.KEEP, tokens, 151936)
    assert options.budget <= 1.8 * made.saved_bytes
    assert sum(chosen.asked[1]) > made.saved_bytes + 2 * 151936 * 2048


@pytest.mark.parametrize("free", [4 * GIB, 9 * GIB + 12345, 21 * GIB])
def test_it_takes_half_of_what_is_free(chosen, free):
    assert 0.43 * free < chosen(RL, 32768, free) <= free / 2


def test_it_never_takes_less_than_the_default(chosen):
    assert plan.budget_for(RL, plan.Strategy.KEEP) > 1.5 * GIB
    assert [chosen(RL, 32768, free) for free in (0, GIB, 3 * GIB)] == [None] * 3


def test_a_failed_allocation_leaves_the_default(chosen):
    assert chosen(RL, 32768, 70 * GIB, fits=False) is None


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        (RL, 4096),
        (RL._replace(weight_grad=False), 1024),
        (RL._replace(weight_grad=False, hidden_grad=False), 32768),
        (JSD, 2048),
    ],
)
def test_a_call_that_would_gain_nothing_does_not_ask(chosen, options, tokens):
    assert (chosen(options, tokens, 70 * GIB), chosen.asked) == (None, [])


@pytest.mark.parametrize(("free", "expected"), [(2**20, 3), (200_000, 4 - 144 / 400)])
def test_the_budget_reaches_the_plan(backend, gemms, free, expected):
    inputs = head()
    with pretending(free):
        result, _ = compare("linear_logprobs", inputs, backend=backend, memory_budget="auto")
    assert gemms(inputs) == pytest.approx(expected)
    if backend == "triton":
        assert same_bits(result.logprobs, loss_head.linear_logprobs(**inputs, backend=backend).logprobs)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_jsd"])
def test_compiled_it_is_the_default(name):
    torch.compiler.reset()
    inputs = (pair if name == "linear_jsd" else head)()

    def loss(**options):
        return getattr(loss_head, name)(**inputs, **options, backend="torch").loss

    compiled = torch.compile(lambda: loss(memory_budget="auto"), fullgraph=True, backend="aot_eager")
    with pretending(2):
        assert same_bits(compiled(), loss())
