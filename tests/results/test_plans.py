"""Each plan, forced by a budget: right results, and the number of GEMMs that it promises."""

import math

import pytest
import torch

import loss_head
from harness import ALL_OUTPUTS, BF16, DEVICE, FP16, FP32, ONE_CHUNK, ONE_TILE, TWO_BLOCKS, budget, compare, head
from loss_head._common.blocks import Block
from loss_head._common.options import Transform
from loss_head._common.token_stats import Wanted
from loss_head._engine import backend as _backend

DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
LOGPROBS, CE = "linear_logprobs", "linear_cross_entropy"
FROZEN = ("hidden",)


@DTYPES
@pytest.mark.parametrize(
    ("name", "train", "size", "expected"),
    [
        pytest.param(LOGPROBS, (), None, 1, id="no gradient"),
        pytest.param(LOGPROBS, (), ONE_TILE, 1, id="no gradient, in blocks"),
        pytest.param(LOGPROBS, FROZEN, None, 2, id="frozen"),
        pytest.param(LOGPROBS, FROZEN, ONE_TILE, 2, id="frozen, in blocks"),
        pytest.param(CE, FROZEN, ONE_CHUNK, 2, id="frozen mean"),
        pytest.param(LOGPROBS, None, None, 3, id="kept"),
        pytest.param(CE, None, None, 3, id="kept mean"),
        pytest.param(CE, None, ONE_CHUNK, 3, id="token chunks"),
        pytest.param(LOGPROBS, None, TWO_BLOCKS, 4 - 144 / 400, id="vocabulary blocks"),
        pytest.param(LOGPROBS, None, ONE_TILE, 4 - 128 * 144 / (150 * 400), id="blocks of both"),
        pytest.param(CE, None, ONE_TILE, 4 - 128 * 144 / (150 * 400), id="mean, no room for a chunk"),
    ],
)
def test_plan(backend, gemms, dtype, name, train, size, expected):
    inputs = head(dtype=dtype, bias=True, train=train)
    options = {"outputs": ALL_OUTPUTS} if name == LOGPROBS else {}
    compare(name, inputs, backend=backend, memory_budget=budget(size, dtype), **options)
    assert gemms(inputs) == pytest.approx(expected)


@DTYPES
@pytest.mark.parametrize(
    ("train", "size", "softcap", "expected"),
    [
        pytest.param(None, None, None, 3, id="from E"),
        pytest.param(None, TWO_BLOCKS, None, 4 - 144 / 400, id="from part of E"),
        pytest.param(None, None, 5.0, 4, id="E holds the softcap's derivative"),
        pytest.param(FROZEN, ONE_TILE, None, 4, id="frozen keeps no E"),
    ],
)
def test_entropy_gradient(backend, gemms, dtype, train, size, softcap, expected):
    inputs = head(dtype=dtype, bias=True, train=train)
    options = {"memory_budget": budget(size, dtype), "softcap": softcap, "outputs": ("entropy", "logsumexp")}
    compare(LOGPROBS, inputs, ("logprobs", "entropy", "logsumexp"), backend=backend, **options)
    assert gemms(inputs) == pytest.approx(expected)


@pytest.mark.parametrize("fields", [("logprobs", "entropy"), ("logprobs",)], ids=["right", "wrong"])
@pytest.mark.parametrize(
    ("train", "size", "softcap", "expected"),
    [
        (FROZEN, None, None, 2),
        (FROZEN, TWO_BLOCKS, None, 3 - 144 / 400),
        (FROZEN, None, 5.0, 3),
        (None, None, None, 3),
        (None, None, 5.0, 4),
    ],
)
def test_a_hint_of_the_entropys_gradient(backend, gemms, fields, train, size, softcap, expected):
    inputs = head(train=train) | {"differentiate": ("entropy",)}
    compare(LOGPROBS, inputs, fields, backend=backend, memory_budget=size, softcap=softcap)
    assert gemms(inputs) == pytest.approx(expected)


def test_a_hint_of_a_score_that_is_not_asked_for_costs_nothing(backend, gemms):
    inputs = head(train=FROZEN) | {"differentiate": ("entropy", "logsumexp")}
    compare(LOGPROBS, inputs, backend=backend, memory_budget=ONE_TILE, outputs=())
    assert gemms(inputs) == pytest.approx(2)


@pytest.mark.parametrize(
    ("train", "size", "softcap", "expected"),
    [(None, None, None, 3), (None, ONE_CHUNK, None, 3), (FROZEN, ONE_CHUNK, None, 2), (None, ONE_CHUNK, 5.0, 4)],
)
def test_label_smoothing(backend, gemms, train, size, softcap, expected):
    inputs = head(bias=True, train=train)
    compare(CE, inputs, backend=backend, memory_budget=size, softcap=softcap, label_smoothing=0.4, z_loss=0.01)
    assert gemms(inputs) == pytest.approx(expected)


@pytest.mark.parametrize("train", [None, FROZEN])
def test_entropy_that_is_only_logged_costs_nothing(backend, gemms, monkeypatch, train):
    monkeypatch.delattr(_backend.choose_backend(backend, DEVICE), "exps_to_gradient")
    inputs = head(train=train)
    compare(LOGPROBS, inputs, ("logprobs",), backend=backend, softcap=5.0)
    assert gemms(inputs) == (2 if train else 3)


@pytest.mark.parametrize("skip_ignored", [True, False])
def test_ignored_rows_cost_no_gemm(backend, gemms, skip_ignored):
    inputs = head()
    inputs["labels"][::2] = -100
    compare(CE, inputs, backend=backend, skip_ignored=skip_ignored)
    # With no sync, Triton's backward still leaves out the last tile, since the 75 scored rows fit in the first.
    assert gemms(inputs) == pytest.approx(1.5 if skip_ignored else {"torch": 3, "triton": 1 + 2 * 128 / 150}[backend])


def test_no_grad_mode_is_one_gemm(backend, gemms):
    inputs = head()
    with torch.no_grad():
        assert not loss_head.linear_cross_entropy(**inputs, backend=backend, memory_budget=ONE_CHUNK).loss.requires_grad
    assert gemms(inputs) == 1


@pytest.mark.parametrize("size", [None, math.inf, TWO_BLOCKS, ONE_CHUNK])
@pytest.mark.parametrize("name", [LOGPROBS, CE])
def test_every_option_at_once(backend, name, size):
    inputs = head(tokens=(2, 100), vocab=450, bias=True, ignored=0.2)
    inputs["labels"].clamp_(max=402)
    with torch.no_grad():
        inputs["weight"][403:] = inputs["bias"][403:] = math.nan
    options = {"logit_scale": 1.7, "softcap": 8.0, "temperature": 0.6, "vocab_size": 403, "memory_budget": size}
    if name == CE:
        options |= {"z_loss": 0.02, "token_weights": torch.rand(2, 100, device=DEVICE), "num_items_in_batch": 77}
    _, grads = compare(name, inputs, backend=backend, **options)
    assert not grads["weight"][403:].any()
    assert not grads["bias"][403:].any()


@pytest.mark.parametrize("family", ["ampere", "blackwell", "small blackwell"])
def test_tiles_with_128_columns_agree_to_the_bit(triton_tiles, monkeypatch, family):
    """Each family's tiles give the plain one's scores, also for a transposed head whose padding holds NaN."""
    real = triton_tiles.processor(DEVICE)
    if "blackwell" in family and real.family not in ("hopper", family):
        pytest.skip("needs descriptors and their shared memory")
    # The interpreter rounds after each step of the main loop, so there the tiles' depths agree only within one step.
    width = 32 if DEVICE.type == "cpu" else 272
    inputs = head(width=width, vocab=403, spread=15.0)
    padded = torch.full((width, 416), torch.nan, dtype=BF16, device=DEVICE)
    padded[:, :403] = inputs["weight"].detach().T
    across = padded[:, :403].T.requires_grad_()
    assert triton_tiles.lies_across(across)

    monkeypatch.setattr(triton_tiles, "processor", lambda device: real._replace(family="other"))
    expected = loss_head.linear_logprobs(**inputs, backend="triton").logprobs
    monkeypatch.setattr(triton_tiles, "processor", lambda device: real._replace(family=family))
    assert triton_tiles.choose_tile(inputs["weight"]).descriptors == ("blackwell" in family)
    assert not triton_tiles.product_tile(inputs["weight"], inputs["hidden"]).descriptors
    for weight in (inputs["weight"], across):
        scores, _ = compare(LOGPROBS, inputs | {"weight": weight}, backend="triton")
        assert torch.equal(scores.logprobs, expected)


def test_a_program_redoes_several_tiles(triton_tiles, monkeypatch):
    monkeypatch.setattr(triton_tiles, "processor", lambda device: triton_tiles.Processor("ampere", 1))
    monkeypatch.setattr("loss_head._triton.projection._MOST_REDO_PROGRAMS", 3)
    compare(LOGPROBS, head(150, 64, 401, spread=60.0), backend="triton")


@pytest.mark.parametrize("family", ["other", "amd"])
@pytest.mark.parametrize(("train", "size"), [(None, None), (None, ONE_TILE), (FROZEN, ONE_TILE)])
def test_portable_tiles(triton_tiles, monkeypatch, family, train, size):
    monkeypatch.setattr(triton_tiles, "processor", lambda device: triton_tiles.Processor(family, 1))
    inputs = head(width=72, vocab=401, bias=True, train=train, spread=15.0)
    assert not triton_tiles.choose_tile(inputs["weight"]).descriptors
    compare(LOGPROBS, inputs, backend="triton", memory_budget=size, outputs=ALL_OUTPUTS)


def test_a_projection_in_several_launches(triton_tiles, monkeypatch):
    inputs = head(300, 64, 700, ignored=0.2)
    whole = loss_head.linear_logprobs(**inputs, backend="triton").logprobs
    monkeypatch.setattr("loss_head._triton.gemm._DEPTH_PER_LAUNCH", 128)
    monkeypatch.setattr(triton_tiles, "processor", lambda device: triton_tiles.Processor("hopper", 2))
    scores, _ = compare(LOGPROBS, inputs, backend="triton")
    assert torch.equal(scores.logprobs, whole)


@pytest.mark.parametrize("ignored", [0.0, 0.4, 1.0])
def test_tokens_listed_by_several_programs(backend, ignored):
    compare(LOGPROBS, head(2100, 8, 40, ignored=ignored), backend=backend)


def test_the_projection_stops_at_the_count_on_the_device(triton_tiles):
    """The host launches it for all rows, before it knows how many are ignored."""
    triton_backend, (hidden, weight, labels) = _backend.choose_backend("triton", DEVICE), head(300).values()
    labels[100:] = -100
    token_stats, _, targets, counts = triton_backend.list_tokens(labels, 400, -100, scored_first=True)
    operands = hidden.detach(), weight.detach(), None, targets
    block = Block(*operands, 0, 0, counts, 400, Transform(log2_factor=math.log2(math.e)), 0)
    exps = torch.full((300, 448), -1, dtype=BF16, device=DEVICE)[:, :400]
    triton_backend.choose_exp_offset(block, token_stats)
    triton_backend.score_block(block, token_stats, Wanted(0), exps)
    assert (exps[:100] >= 0).all()
    assert (exps[128:] == -1).all()
