"""Torch's tools for counting FLOPs and for planning without data."""

import contextlib
import dataclasses
import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import loss_head
from harness import (
    ALL_OUTPUTS,
    FP16,
    FP32,
    ONE_TILE,
    head,
    keywords,
    leaves,
    logits,
    low_rank,
    pair,
    randn,
    tensor,
    token_ids,
)
from processes import environment

LOGITS, LOGPROBS, CE, JSD = "token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"
TOKENS, VOCAB = (2, 5), 40


def step(name, inputs, **options):
    """Returns the result and the gradients."""
    result = getattr(loss_head, name)(**keywords(inputs), **options)
    loss = (result.loss if name in (CE, JSD) else result.entropy).sum()
    if loss.requires_grad:
        loss.backward()
    return result, {key: value.grad for key, value in leaves(inputs).items()}


def dense_step(inputs):
    values = inputs["hidden"] @ inputs["weight"].T
    if "low_hidden" in inputs:
        values = values + inputs["low_hidden"] @ inputs["low_weight"].T
    if "teacher_hidden" in inputs:
        values = values + inputs["teacher_hidden"] @ inputs["teacher_weight"].T
    if values.requires_grad:
        values.sum().backward()


def flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", [LOGPROBS, CE, JSD])
@pytest.mark.parametrize("train", ["hidden weight", "hidden", "", "hidden low_hidden low_weight", "low_weight"])
def test_the_flops_are_those_of_a_dense_head(name, train):
    shape = {"tokens": TOKENS, "vocab": VOCAB, "ignored": 0.3, "train": train.split()}
    inputs = pair(**shape, teacher_width=24) if name == JSD else head(**shape)
    if "low" in train:
        inputs |= low_rank(inputs, dtype=FP32, train=train.split())
    assert flops(step, name, inputs, backend="torch", memory_budget=ONE_TILE) == flops(dense_step, inputs) > 0


def test_a_backward_into_a_buffer_is_counted_without_its_forward(backend):
    inputs = head(10, 32, VOCAB)
    buffer = torch.zeros_like(inputs["weight"], dtype=FP32)
    loss = loss_head.linear_cross_entropy(**inputs, weight_grad=buffer, backend=backend).loss
    assert flops(loss.backward) == 2 * (2 * 10 * 32 * VOCAB)


def test_scores_from_logits_take_no_gemm():
    assert flops(step, LOGITS, logits(), backend="torch") == 0


def test_the_import_brings_neither_the_counter_nor_triton(tmp_path):
    program = "import sys, torch; before = set(sys.modules); import loss_head; print(*set(sys.modules) - before)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment(tmp_path)).split()
    assert "loss_head" in imported
    assert not {"triton", "torch.utils.flop_counter"} & set(imported)


def with_every_option(name):
    """Returns a call's tensors and its other options."""
    options = {"logit_scale": 2.0, "softcap": 30.0, "vocab_size": VOCAB}
    if name == LOGITS:
        inputs, options["inplace_backward"] = logits(TOKENS, VOCAB), True
    else:
        inputs = (pair if name == JSD else head)(TOKENS, vocab=VOCAB, dtype=FP16, bias=True, ignored=0.3)
        inputs |= low_rank(inputs, dtype=FP32) | {"weight_grad": torch.zeros_like(inputs["weight"], dtype=FP32)}
        options |= {"memory_budget": "auto"} | ({} if name == JSD else {"grad_samples": 10})
    inputs["temperature"] = torch.tensor(0.5) if name == CE else randn(2, 1).exp()
    if name in (LOGITS, LOGPROBS):
        inputs |= {key: token_ids(TOKENS, 3, VOCAB) for key in ("ids", "support")}
        inputs["use_support"] = (randn(*TOKENS) > 0).long()
        options |= {"outputs": ALL_OUTPUTS, "top_k": 2}
    elif name == CE:
        inputs |= {"num_items_in_batch": torch.tensor(7), "token_weights": randn(*TOKENS).requires_grad_()}
        options |= {"label_smoothing": 0.1, "z_loss": 0.01}
    else:
        inputs |= {"num_items_in_batch": tensor([7.0]), "mask": inputs["mask"].long()}
    return inputs, options


def described(value):
    if dataclasses.is_dataclass(value):
        return described(vars(value))
    if isinstance(value, dict):
        return {key: described(field) for key, field in value.items()}
    return None if value is None else (value.shape, value.dtype, value.requires_grad)


@pytest.mark.parametrize("name", [LOGITS, LOGPROBS, CE, JSD])
@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_every_option_runs_without_data(name, kind):
    inputs, options = with_every_option(name)
    mode = FakeTensorMode() if kind == "fake" else contextlib.nullcontext()
    if kind == "fake":
        empty = {key: mode.from_tensor(value) for key, value in inputs.items()}
    else:
        empty = {key: value.detach().to("meta").requires_grad_(value.requires_grad) for key, value in inputs.items()}
    with mode:
        actual = step(name, empty, **options)
    assert [*map(described, actual)] == [*map(described, step(name, inputs, **options, backend="torch"))]
