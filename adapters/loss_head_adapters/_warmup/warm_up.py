"""Runs the warm-up calls on Triton, and checks their results against the torch backend."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import math
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from .._common.device import current_device
from .._common.errors import describe
from .rehearsal import Call, Inputs, Model, Rehearsal

# Tolerances are relative to a result's largest entry, or to 1 if that is larger and the result is no gradient. They are
# loose because gradients are rounded to 16 bits several times, and FP32 operands may be rounded to TF32. A false alarm
# would slow a job down, and a miscompiled kernel is off by far more.
_VALUE_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 4e-2
# These results are not compared, because the backends may break a near tie between logits differently.
_UNCHECKED = ("is_top1", "accuracy", "top_ids")


@contextlib.contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Restores torch's defaults, since the caller may have set no_grad, inference mode, autocast or a device."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, torch.device("cpu"):
        yield


def _run(module: ModuleType, call: Call, inputs: Inputs, **overrides: object) -> dict[str, Tensor]:
    positional, keywords, leaves = inputs.arguments(call)
    devices, samples = [] if inputs.device.type == "cpu" else [inputs.device], keywords.get("grad_samples") is not None
    with torch.random.fork_rng(devices, samples, device_type=inputs.device.type):  # The caller's random state is kept.
        result = getattr(module, call.function)(*positional, **{**keywords, **overrides})
    values = {name: value for name, value in vars(result).items() if torch.is_tensor(value) and name not in _UNCHECKED}
    if lacking := [name for name in call.differentiated if name not in values]:
        raise ValueError(f"differentiate names {lacking[0]!r}, so outputs must name it too")
    if leaves:
        scores = [values[name] for name in call.differentiated]
        # A near tie may change which columns are the top k, so those get a gradient of 0.
        upstream = [torch.full_like(values[name], name != "top_logprobs") for name in call.differentiated]
        gradients = torch.autograd.grad(scores, list(leaves.values()), upstream)
        values |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients)}
    if "weight" in leaves:
        # We compare only some rows of dW, because two whole copies could take gigabytes. Rows that are no label are
        # compared separately, since they hold only the softmax's small term.
        gradient = values["gradient of weight"]
        others = ~torch.isin(torch.arange(len(gradient[:256]), device=gradient.device), inputs.columns)
        values["gradient of weight"] = gradient[inputs.columns[:, 0]]
        values["gradient of weight away from the labels"] = gradient[:256] * others[:, None]
    return {name: value.detach() for name, value in values.items()}


def check_options(module: ModuleType, rehearsal: Rehearsal) -> None:
    """Runs each call on a tiny CPU head, so that a bad option raises its own error and is not blamed on Triton."""
    # `top_k` has to fit the vocabulary, so with it that keeps its size.
    vocab = rehearsal.model.vocab_size if any("top_k" in call.options for call in rehearsal.calls) else 2
    sizes = {"hidden_size": 1, "teacher_hidden_size": 1, "vocab_size": vocab, "padded_vocab_size": vocab}
    device = torch.device("cpu")
    with plain_torch(device):
        inputs = Inputs(dataclasses.replace(rehearsal.model, **sizes), 2, device)  # type: ignore[arg-type]
        for call in rehearsal.calls:
            _run(module, call, inputs, backend="torch")


def _difference(results: dict[str, Tensor], expected: dict[str, Tensor], model: Model) -> str | None:
    tolerance = _ROUNDED_TOLERANCE if torch.float32 in (model.dtype, model.teacher_dtype) else _VALUE_TOLERANCE
    for name, wanted in expected.items():
        got, reference = results[name].float(), wanted.float()
        size = reference.nan_to_num(0, 0, 0).abs().max().item()
        allowed = tolerance * max(size, 1)
        if name.startswith("gradient"):
            allowed = _ROUNDED_TOLERANCE * size + 1e-6  # The constant allows for gradients that are subnormal in fp16.
        error = torch.where(got == reference, 0, got - reference).abs().max().item()
        if not error <= allowed:
            return f"its {name} is off the torch backend's by {error:.2g}, where {allowed:.2g} is allowed"
    return None


def _tempered(call: Call) -> Call:
    """Replaces scales, temperatures, softcaps and `grad_samples` with moderate values.

    Their values do not affect which kernels compile, and extreme ones would leave only noise to compare.
    """
    scales = [name for name in call.options if name.endswith(("temperature", "logit_scale"))]
    options = {name: value for name, value in call.options.items() if name not in scales or torch.is_tensor(value)}
    caps = {name: 30.0 for name, value in options.items() if name.endswith("softcap") and value is not None}
    samples = {} if options.get("grad_samples") is None else {"grad_samples": 30_000}
    return call._replace(options=options | caps | samples)


def _fault_of(module: ModuleType, call: Call, inputs: Inputs) -> str | None:
    def under(budget: float) -> dict[str, float]:
        return {} if call.function == "token_logprobs" else {"memory_budget": budget}

    expected = _run(module, call, inputs, backend="torch", **under(math.inf))
    for budget in call.budgets:
        for may_retry in (True, False):
            try:
                results = _run(module, call, inputs, backend="triton", **under(budget))
                fault = _difference(results, expected, inputs.model)
                break
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # On a network disk, another rank may replace a file of Triton's cache while it is being read.
                if not (may_retry and isinstance(error, OSError) and error.errno == errno.ESTALE):
                    return f"{call.function} failed on {inputs.device} ({describe(error)})"
        if fault is not None:
            return f"{call.function} is wrong on {inputs.device}: {fault}"
    return None


def _first_fault(module: ModuleType, rehearsal: Rehearsal, device: torch.device) -> str | None:
    with plain_torch(device):
        inputs = Inputs(rehearsal.model, rehearsal.tokens, device)
        faults = (_fault_of(module, _tempered(call), inputs) for call in rehearsal.calls)
        return next((fault for fault in faults if fault is not None), None)


def triton_fault(module: ModuleType, rehearsal: Rehearsal) -> str | None:
    """Returns why Triton cannot run these calls correctly, or None if it can."""
    try:
        device = current_device()
        fault = _first_fault(module, rehearsal, device)
        if fault is None and device.type != "cpu":
            with torch.get_device_module(device).device(device):
                # We return the memory to the driver, because NCCL and vLLM allocate outside torch's pool.
                torch.get_device_module(device).empty_cache()
        return fault
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # For example, the driver may be too old for this torch.
        return f"Triton could not be checked on this device ({describe(error)})"
