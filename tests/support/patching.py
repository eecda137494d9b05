"""A step of a model, stock and under `patch_transformers`."""

import contextlib

import torch
from torch.nn import functional

import tiny
from loss_head_adapters import patch_transformers
from loss_head_adapters._logits import is_deferred  # noqa: F401  It says that logits have not been computed.
from tiny import assert_same_tensors, transformers, watching


def step(model, **inputs):
    """The outputs and gradients, with the same dropout each time."""
    model.zero_grad()
    torch.manual_seed(0)
    outputs = model(**tiny.batch() | inputs)
    (outputs[0] * 3).backward()
    return outputs, gradients_of(model)


def gradients_of(model):
    return {name: value.grad.clone() for name, value in model.named_parameters() if value.grad is not None}


@contextlib.contextmanager
def no_logits(expected=True):
    """Checks that no linear layer has an output as wide as the vocabulary, or with False that one has."""
    widths, linear = set(), functional.linear

    def watched(hidden, weight, bias=None):
        widths.add(len(weight))
        return linear(hidden, weight, bias)

    functional.linear = watched
    try:
        yield
    finally:
        functional.linear = linear
    assert widths
    assert (tiny.VOCAB not in widths) == expected


def patched(model, **options):
    return patch_transformers(model, warm_up=False, **options)


def compare(model, **inputs):
    """Returns the patched outputs and the calls of the kernels."""
    stock, expected = step(model, **inputs)
    with watching(patched(model)) as calls:
        ours, gradients = step(model, **inputs)
    torch.testing.assert_close(ours[0], stock[0], rtol=1e-5, atol=1e-5)
    assert_same_tensors(gradients, expected)
    return stock, ours, calls


class Custom(transformers.LlamaForCausalLM):
    """Stands for remote code: `finish` takes the logits and the labels to the loss."""

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return transformers.modeling_outputs.CausalLMOutput(loss=self.finish(logits, labels), logits=logits)


def custom(finish):
    model = tiny.model()
    model.__class__, model.finish = Custom, finish
    return model


def plain_loss(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **options)
