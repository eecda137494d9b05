"""DTensors on real meshes, against the oracle on whole tensors."""

import dataclasses
import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import loss_head
from harness import (
    DEVICE,
    FP16,
    FP32,
    assert_fields,
    assert_gradients,
    expect,
    gradients,
    head,
    keywords,
    language_head,
    leaves,
    logits,
    low_rank,
    pair,
    randn,
    relative_error,
    same_bits,
    tensor,
    token_ids,
)
from ranks import VOCAB_DIMS, logged_collectives

LOGITS, LOGPROBS, CE, JSD = NAMES = "token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"
R, S = Replicate(), Shard
TOKENS, VOCAB = (3, 6), 63
# Each is the mesh's shape, then the placements of the hidden states, the head and the labels. None is a plain tensor.
LAYOUTS = {
    "tp": ((4,), [R], [S(0)], None),
    "tp with plain hidden states": ((4,), None, [S(0)], None),
    "plain hidden states on a larger mesh": ((2, 2), None, [R, S(0)], None),
    "dp by tp": ((2, 2), [S(0), R], [R, S(0)], [S(0), R]),
    "dp by sequence-parallel tp": ((2, 2), [S(0), S(1)], [R, S(0)], [S(0), R]),
    "a head sharded over dp too": ((2, 2), [S(0), R], [S(0), S(0)], [R, R]),
    "dp alone": ((2, 2), [S(0), S(1)], [S(0), R], [S(0), S(1)]),
}
NAMES_ITS_GROUP = ("tp with plain hidden states", "plain hidden states on a larger mesh", "dp by sequence-parallel tp")


@functools.cache
def mesh_of(shape):
    return init_device_mesh(DEVICE.type, shape)


def placed(value, mesh, placements):
    if placements is None or not torch.is_tensor(value):
        return value
    return distribute_tensor(value.detach(), mesh, placements).requires_grad_(value.requires_grad)


def distributed(layout, inputs):
    shape, states, heads, tokens = LAYOUTS[layout]
    mesh, result = mesh_of(shape), {}
    for name, value in inputs.items():
        placements = heads if name in VOCAB_DIMS else states if name.endswith("hidden") else tokens
        if name == "num_items_in_batch":
            placements = [R] * mesh.ndim
        if name.endswith("logits"):
            placements = [
                S(2) if own == S(0) and dim == mesh.ndim - 1 else other
                for dim, (own, other) in enumerate(zip(heads, states or [R, R]))
            ]
        result[name] = placed(value, mesh, placements)
    return result | ({"vocab_group": mesh.get_group(mesh.ndim - 1)} if layout in NAMES_ITS_GROUP else {})


def whole(value):
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: whole(field) for name, field in vars(value).items()})
    return value.full_tensor() if isinstance(value, DTensor) else value


def run(_, layout, name, inputs, upstream, options, compiles=False):
    inputs, function = distributed(layout, inputs), getattr(loss_head, name)
    if compiles:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    result = function(**keywords(inputs), **options)
    lead = next(inputs[key] for key in ("labels", "mask", "hidden") if inputs.get(key) is not None)
    assert isinstance(result.entropy, DTensor) == isinstance(lead, DTensor)
    grads = gradients(whole(result), upstream, inputs)
    assert {key: type(grad) for key, grad in grads.items()} == {key: type(inputs[key]) for key in grads}
    return whole(result), {key: whole(grad) for key, grad in grads.items()}


def compare(ranks, layout, name, inputs, differentiate, compiles=False, **options):
    shapes = expect(name, inputs, {}, **options)[0]
    upstream = {key: randn(*getattr(shapes, key).shape) for key in differentiate}
    expected, expected_gradients = expect(name, inputs, upstream, **options)
    for result, grads in ranks.run(4, run, layout, name, inputs, upstream, options, compiles):
        assert_fields(result, expected)
        assert_gradients(grads, expected_gradients, inputs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_every_function(ranks, layout, name):
    if name == LOGITS:
        inputs = logits(TOKENS, VOCAB, FP32)
    else:
        inputs = (pair if name == JSD else head)(TOKENS, 8, VOCAB, FP32, bias=True, ignored=0.3)
        inputs |= low_rank(inputs)
    inputs["temperature"] = 0.5 + torch.rand(TOKENS).to(DEVICE)
    if name in (CE, JSD):
        compare(ranks, layout, name, inputs, ["loss"])
    else:
        inputs["ids"] = token_ids(TOKENS, 3, VOCAB)
        compare(ranks, layout, name, inputs, ["logprobs", "entropy", "id_logprobs", "top_logprobs"], top_k=2)


@pytest.mark.parametrize("layout", ["tp", "dp by tp", "dp alone"])
def test_a_mixture_with_a_teachers_logits_and_a_tail(ranks, layout):
    inputs = head(TOKENS, 8, VOCAB, FP32, ignored=0.3)
    more = {"teacher_logits": randn(*TOKENS, VOCAB), "tv_weight": randn(*TOKENS).abs()}
    compare(ranks, layout, JSD, inputs | more, ["loss"], ce_weight=0.5, outputs=["agreement"])
    inputs["ids"] = token_ids(TOKENS, 3, VOCAB)
    compare(ranks, layout, LOGPROBS, inputs, ["tail_logprob"], outputs=["entropy", "tail_logprob"], grad_tolerance=1e-6)


def weighted(scores, weights):
    return scores.logprobs * weights


def own_loss(_, layout, inputs):
    hidden, weight, labels, weights = distributed(layout, inputs).values()
    result = loss_head.linear_loss(hidden, weight, labels, weighted, weights)
    result.loss.backward()
    return whole(result), {"hidden": whole(hidden.grad), "weight": whole(weight.grad)}


@pytest.mark.parametrize("layout", ["tp", "dp by tp"])
def test_a_callers_loss(ranks, layout):
    inputs, weights = head(TOKENS, 8, VOCAB, FP32, ignored=0.3), randn(*TOKENS)
    expected = expect("linear_loss", inputs, {"loss": tensor(1.0)}, loss_fn=weighted, data=[weights])
    for result, grads in ranks.run(4, own_loss, layout, inputs | {"weights": weights}):
        assert_fields(result, expected[0])
        assert_gradients(grads, expected[1], inputs)


@pytest.mark.parametrize("options", [{"reduction": "sum"}, {"reduction": "none"}, {"num_items_in_batch": 7}], ids=str)
def test_a_loss_covers_the_tokens_of_the_whole_mesh(ranks, options):
    compare(ranks, "dp by tp", CE, head(TOKENS, 8, 64, FP32, ignored=0.3), ["loss"], vocab_size=64, **options)


def test_on_triton_with_padding_and_one_rank_that_scores_nothing(ranks):
    pytest.importorskip("triton")
    inputs = head(TOKENS, 8, VOCAB, FP32)
    inputs["labels"] %= 50
    inputs["labels"][2] = -100
    compare(ranks, "dp by tp", CE, inputs, ["loss"], backend="triton", vocab_size=50)


def test_compiled(ranks):
    compare(ranks, "dp by tp", CE, head((4, 6), 8, VOCAB, FP32, ignored=0.3), ["loss"], compiles=True)


def placements_of(_, inputs, options):
    inputs = distributed("dp by tp", inputs)
    with logged_collectives(log := []):
        loss = loss_head.linear_cross_entropy(**inputs, **options, backend="torch").loss
        grads = torch.autograd.grad(loss, [inputs["hidden"], inputs["weight"]])
    return [list(value.placements) for value in (loss, *grads)], [kind for kind, _ in log], whole(grads[0])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("reduces", [True, False])
def test_gradients_come_back_partial_where_they_are(ranks, reduces, reduction):
    inputs, options = head(TOKENS, 8, VOCAB, FP32), {"reduce_hidden_grad": reduces, "reduction": reduction}
    expected = expect(CE, inputs, {"loss": tensor(1.0)}, **options)[1]["hidden"]
    loss = [Partial() if reduction == "sum" and not reduces else R, R]
    for placements, collectives, grad in ranks.run(4, placements_of, inputs, options):
        assert placements == [loss, [S(0), R if reduces else Partial()], [Partial(), S(0)]]
        assert collectives == ["all_gather", "all_reduce"][: 1 + reduces]
        assert relative_error(grad, expected) < 3e-5


def with_own_labels(_, inputs):
    inputs = distributed("dp by tp", inputs)
    return whole(loss_head.linear_cross_entropy(**inputs | {"labels": inputs["labels"].to_local()}).loss).item()


def test_plain_labels_give_the_same_mean_where_tokens_are_split(ranks):
    inputs = head(TOKENS, 8, VOCAB, FP32, ignored=0.3)
    assert ranks.run(4, with_own_labels, inputs) == pytest.approx([expect(CE, inputs, {})[0].loss.item()] * 4)


def read_on_each_rank(_, name, inputs, options):
    inputs = distributed("dp by tp", inputs)
    result = getattr(loss_head, name)(**inputs, **options, backend="torch")
    fields = {key: value for key, value in vars(result).items() if key != "per_token" and value is not None}
    assert [key for key, value in fields.items() if value.requires_grad] == ["loss"]
    read = {key: value.item() for key, value in fields.items()}
    loss = result.loss
    loss /= 4
    loss.square().backward()
    return read, {key: whole(value.grad) for key, value in leaves(inputs).items()}


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"num_items_in_batch": 7.0}], ids=str)
@pytest.mark.parametrize("name", [CE, JSD])
def test_each_rank_reads_the_whole_loss_and_its_metrics(ranks, name, options):
    inputs = (pair if name == JSD else head)(TOKENS, 8, VOCAB, FP32, ignored=0.3)
    if "num_items_in_batch" in options:
        inputs["num_items_in_batch"], options = randn().fill_(7).requires_grad_(), {}
    expected = expect(name, inputs, {}, **options)[0]
    expected_gradients = expect(name, inputs, {"loss": expected.loss.detach() / 8}, **options)[1]
    for read, grads in ranks.run(4, read_on_each_rank, name, inputs, options):
        assert read == pytest.approx({key: getattr(expected, key).item() for key in read}, rel=1e-5)
        assert_gradients(grads, expected_gradients, inputs)


def on_own_tokens(_, name, inputs):
    """Plain hidden states, which differ along the mesh's first dimension. Returns the step that SGD takes."""
    inputs, rank = distributed("plain hidden states on a larger mesh", inputs), mesh_of((2, 2)).get_local_rank(0)
    heads = {key: value for key, value in leaves(inputs).items() if key in VOCAB_DIMS}
    own = {key: value.chunk(2)[rank] for key, value in inputs.items() if key.endswith(("hidden", "labels"))}
    result = getattr(loss_head, name)(**keywords(inputs | own), backend="torch")
    (result.logprobs.mean() if name == LOGPROBS else result.loss).backward()
    before = {key: value.detach().clone() for key, value in heads.items()}
    torch.optim.SGD(heads.values(), lr=64).step()
    return {key: whole(before[key] - value.detach()) / 64 for key, value in heads.items()}


@pytest.mark.parametrize("name", [LOGPROBS, CE, JSD])
def test_a_replicated_head_averages_the_gradients_of_plain_hidden_states(ranks, name):
    inputs = (pair if name == JSD else head)(8, 8, VOCAB, FP32, bias=True, train=("weight", "bias"))
    inputs |= low_rank(inputs, train=("low_weight",))
    expected = expect(
        name, inputs, {"logprobs": randn(8).fill_(1 / 8)} if name == LOGPROBS else {"loss": randn().fill_(1)}
    )[1]
    for grads in ranks.run(4, on_own_tokens, name, inputs):
        assert_gradients(grads, expected, inputs)


def sampled_from_own_seed(group, name, inputs, compiles):
    torch.manual_seed(group.rank())
    mesh, function = mesh_of((2, 2)), getattr(loss_head, name)
    hidden, weight = placed(inputs["hidden"], mesh, [R, R]), placed(inputs["weight"], mesh, [R, S(0)])
    if compiles:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    result = function(hidden, weight, inputs["labels"], grad_samples=10, backend="torch")
    (-result.logprobs.mean() if name == LOGPROBS else result.loss).backward()
    return hidden.grad.to_local()


@pytest.mark.parametrize(("name", "compiles"), [(LOGPROBS, False), (CE, False), (CE, True)])
def test_replicas_draw_the_same_sample(ranks, name, compiles):
    inputs = language_head(130, 16, 600, FP32)
    grads = ranks.run(4, sampled_from_own_seed, name, inputs, compiles)
    assert all(same_bits(grad, grads[0]) for grad in grads)
    assert 0.01 < relative_error(grads[0], expect(CE, inputs, {"loss": randn().fill_(1)})[1]["hidden"]) < 0.2


def backward_after_a_write(_, name, inputs, key):
    inputs = distributed("dp by tp", inputs)
    result = getattr(loss_head, name)(**inputs, backend="torch")
    with torch.no_grad():
        inputs[key].mul_(0.5)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        (result.loss if name == CE else result.logprobs.sum()).backward()


@pytest.mark.parametrize(("name", "key"), [(LOGITS, "logits"), (LOGPROBS, "hidden"), (CE, "weight")])
def test_a_write_before_backward_raises(ranks, name, key):
    inputs = logits(TOKENS, VOCAB, FP32) if name == LOGITS else head(TOKENS, 8, VOCAB, FP32, train=("hidden",))
    ranks.run(4, backward_after_a_write, name, inputs, key)


@pytest.mark.parametrize("layout", ["tp", "dp by sequence-parallel tp"])
def test_each_rank_fits_its_own_low_rank_factor_into_fp16(ranks, layout):
    inputs = head(TOKENS, 8, VOCAB, FP16)
    inputs |= low_rank(inputs, dtype=FP32)
    inputs["low_hidden"].data *= 1e7
    inputs["low_weight"].data[:32] *= 1e-7
    inputs["low_weight"].data[32:] *= 1e-8
    compare(ranks, layout, LOGPROBS, inputs, ["logprobs"])


def added_to_a_buffer(_, inputs):
    inputs = distributed("tp", inputs)
    buffer = torch.zeros_like(inputs["weight"])
    loss_head.linear_cross_entropy(**inputs, weight_grad=buffer, backend="torch").loss.backward()
    return whole(buffer)


def test_weight_grad(ranks):
    inputs = head(TOKENS, 8, VOCAB, FP32)
    expected = expect(CE, inputs, {"loss": tensor(1.0)})[1]["weight"]
    assert all(relative_error(buffer, expected) < 3e-5 for buffer in ranks.run(4, added_to_a_buffer, inputs))


def refusals(_, plain):
    inputs, mesh = distributed("dp by tp", plain), mesh_of((2, 2))
    twice = placed(plain["weight"], mesh, [S(0), S(0)])
    for changes, error, message in [
        ({"hidden": plain["hidden"]}, ValueError, r"vocab_group, or make hidden a DTensor.*weight\.full_tensor\(\)"),
        ({"hidden": plain["hidden"], "weight": twice, "vocab_group": mesh.get_group(1)}, ValueError, "unclear which"),
        ({"hidden": placed(plain["hidden"], mesh_of((4,)), [R])}, ValueError, "hidden must be on"),
        ({"bias": placed(torch.ones(64), mesh, [R, S(0)])}, ValueError, r"bias must have shape \[63\]"),
        ({"temperature": placed(torch.ones(3), mesh, [R, R])}, ValueError, r"temperature must have shape \[3, 6\]"),
        ({"bias": randn(VOCAB).requires_grad_()}, TypeError, "bias requires grad and the mesh splits the tokens"),
        ({"weight": plain["weight"]}, TypeError, "hidden may be a DTensor only if weight"),
        ({"vocab_group": mesh.get_group(0)}, ValueError, "vocab_group must be a dimension of"),
        ({"vocab_start": 0}, ValueError, "vocab_start must be None"),
        ({"vocab_size": 64}, ValueError, "63 columns, got 64"),
        ({"sequence_parallel": True}, ValueError, "sequence_parallel must be False"),
        ({"labels": placed(plain["labels"], mesh_of((4,)), [R])}, ValueError, "labels must be on"),
        ({"labels": placed(plain["labels"][:2], mesh, [R, R])}, ValueError, r"labels must have shape \[3, 6\]"),
        ({"weight_grad": torch.zeros_like(inputs["weight"])}, ValueError, "weight_grad must be placed as dW"),
        (distributed("tp", head(TOKENS, 8, 3, FP32)), ValueError, "leave the last rank none"),
    ]:
        with pytest.raises(error, match=message):
            loss_head.linear_cross_entropy(**inputs | changes)


def test_what_is_unclear_is_refused(ranks):
    ranks.run(4, refusals, head(TOKENS, 8, VOCAB, FP32))
