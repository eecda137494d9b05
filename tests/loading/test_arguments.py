"""The arguments that `load` and `warm_up` refuse, and the types of number that they take."""

import functools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import loss_head
from loss_head_adapters import LoadError, load
from loss_head_adapters._common.operands import transform_fault

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")

SMALL = {"hidden_size": 16, "vocab_size": 1024}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1, got 0"),
        ({"hidden_size": 10**400}, ValueError, "hidden_size must be at most"),
        ({"top_k": 5000}, ValueError, "top_k must be None, or between 1 and"),
        ({"use_support": True}, ValueError, "use_support=True needs the width of a support"),
        ({"ids": -(10**5000)}, ValueError, "ids must be at least 0"),
        ({"support": 10**400}, ValueError, "support must be at most"),
        ({"ignore_index": 10**400}, ValueError, "ignore_index"),
        ({"vocab_size": Fraction(1024)}, TypeError, "vocab_size must be an integer"),
        ({"vocab_size": 3.0}, TypeError, "vocab_size must be an integer"),
        ({"padded_vocab_size": 1000}, ValueError, "padded_vocab_size must be at least 1024"),
        ({"dtype": "bf16"}, TypeError, "dtype must be torch.bfloat16"),
        ({"bias": torch.zeros(3)}, TypeError, "bias must be True or False"),
        ({"functions": "linear_jsd"}, TypeError, "functions must be a list"),
        ({"functions": []}, ValueError, "functions must name at least one"),
        ({"functions": ["jsd"]}, ValueError, "functions may name .* got 'jsd'"),
        ({"functions": ["linear_logprobs"], "beta": 1}, TypeError, "option 'beta'"),
        ({"backend": "torch"}, TypeError, "option 'backend'"),
        ({"differentiate": ["entropy"], "outputs": []}, ValueError, "outputs must name it too"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"grad_samples": 0}, ValueError, "grad_samples must be a positive integer"),
        ({"memory_budget": "1GB"}, TypeError, "memory_budget"),
    ],
)
def test_a_bad_argument_to_warm_up_is_no_fallback(arguments, error, message):
    loaded = load(warm_up=False)
    with pytest.raises(error, match=message):
        loaded.warm_up(**SMALL | arguments)
    assert loaded.backend == "triton"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"repo_id": "loss-head"}, ValueError, "repo_id must name a Hub repository"),
        ({"repo_id": "../loss-head"}, ValueError, "repo_id must name a Hub repository"),
        ({"repo_id": Path("org/loss-head")}, TypeError, "A folder goes in snapshot="),
        ({"version": 10**5000}, ValueError, "version must be at most"),
        ({"version": Fraction(1)}, TypeError, "version must be an integer"),
        ({"timeout": -(10**400)}, ValueError, "timeout must be over 0"),
        ({"version": "1"}, TypeError, "version must be an integer"),
        ({"version": 2}, LoadError, "the bundled copy is version 1"),
        ({"revision": "a/../b"}, ValueError, "revision must be a commit"),
        ({"revision": "main"}, ValueError, "needs a repo_id or a snapshot"),
        ({"revision": "bundled-000000000000"}, LoadError, "not revision bundled-000000000000"),
        ({"snapshot": ""}, ValueError, "snapshot must be the path"),
        ({"timeout": float("nan")}, ValueError, "timeout must be over 0"),
        ({"timeout": None}, TypeError, "timeout must be a number"),
        ({"strict": "no"}, TypeError, "strict must be True or False"),
    ],
)
def test_a_bad_argument_to_load(arguments, error, message):
    with pytest.raises(error, match=message):
        load(**arguments)


@pytest.mark.parametrize("timeout", [10**400, Fraction(1, 2), np.float16(3)], ids=["huge", "Fraction", "numpy"])
def test_load_takes_numbers_of_other_types(timeout):
    assert load(version=np.int64(1), timeout=timeout, warm_up=False).source == "bundled"


@pytest.mark.parametrize("ignore_index", [np.int64(-1), 2**40 + 5000])
def test_warm_up_takes_numbers_of_other_types(ignore_index, monkeypatch):
    """The torch backend takes Triton's calls, for speed. A label that is invalid would still fail the check, as NaN."""
    loaded, real = load(warm_up=False, strict=True), loss_head.token_logprobs
    monkeypatch.setattr(
        loss_head,
        "token_logprobs",
        functools.wraps(real)(lambda *a, **options: real(*a, **options | {"backend": "torch"})),
    )
    options = {"functions": ["token_logprobs"], "ignore_index": ignore_index, "temperature": Fraction(1, 2)}
    loaded.warm_up(np.uint8(16), np.int16(32), **options)
    assert loaded.backend == "triton"


def test_a_patch_declines_a_scale_beyond_the_floats():
    assert transform_fault(Fraction(1, 2), np.float16(30), None) is None
    assert "no number from 1e-12 to 1e12" in transform_fault(10**400)
