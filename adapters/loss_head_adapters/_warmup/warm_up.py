"""Runs the warm-up calls on Triton, and checks their results against the torch backend."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import errno
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from .._common.errors import describe
from .._common.progress import announced
from .rehearsal import Call, Inputs, Model, Rehearsal

_Result = TypeVar("_Result")

# Tolerances are relative to a result's largest entry, or to 1 if that is larger and the result is no gradient. They are
# loose because gradients are rounded to 16 bits several times, and FP32 operands may be rounded to TF32. A false alarm
# would slow a job down, and a miscompiled kernel is off by far more.
_VALUE_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 4e-2
# These results are not compared, because the backends may break a near tie between logits differently.
_UNCHECKED = ("is_top1", "accuracy", "top_ids", "agreement")
_SAMPLING = {"grad_samples": 30_000, "grad_tolerance": 1e-4}


def in_plain_torch(function: Callable[[], _Result], device: torch.device) -> _Result:
    """Calls `function` in a new thread, where torch has its defaults and `device` is the current one.

    The caller may be in the middle of a model's forward or backward: under autocast or inference mode, in a checkpoint,
    or under a tool that counts or traces operations. Torch keeps all of that for each thread.
    """
    outcome: Future[_Result] = Future()

    def call() -> None:
        try:
            if device.type != "cpu":
                torch.get_device_module(device).set_device(device)
            with torch.autograd.set_multithreading_enabled(False):  # The caller may be autograd's thread.
                outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse the work once the main thread has ended, and a program may train in another.
    threading.Thread(target=call, name="loss-head").start()
    return outcome.result()


def _run(module: ModuleType, call: Call, inputs: Inputs, **overrides: object) -> dict[str, Tensor]:
    positional, keywords, leaves = inputs.arguments(call)
    devices = [] if inputs.device.type == "cpu" else [inputs.device]
    samples = any(keywords.get(name) is not None for name in _SAMPLING)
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
    inputs = Inputs(dataclasses.replace(rehearsal.model, **sizes), 2, torch.device("cpu"))  # type: ignore[arg-type]
    in_plain_torch(lambda: [_run(module, call, inputs, backend="torch") for call in rehearsal.calls], inputs.device)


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
    """Replaces scales, temperatures, softcaps and the amounts of sampling with moderate values.

    Their values do not affect which kernels compile, and extreme ones would leave only noise to compare.
    """
    scales = [name for name in call.options if name.endswith(("temperature", "logit_scale"))]
    options = {name: value for name, value in call.options.items() if name not in scales or torch.is_tensor(value)}
    caps = {name: 30.0 for name, value in options.items() if name.endswith("softcap") and value is not None}
    samples = {name: value for name, value in _SAMPLING.items() if options.get(name) is not None}
    return call._replace(options=options | caps | samples)


def _under(budget: float, call: Call) -> dict[str, float]:
    return {} if call.function == "token_logprobs" else {"memory_budget": budget}


def _compile_side_by_side(module: ModuleType, calls: list[Call], inputs: Inputs) -> None:
    """Any failure here recurs in the check that follows, which reports it. Older kernels compile one by one there."""
    with contextlib.suppress(Exception), module._compile_only():
        for call in calls:
            for budget in reversed(call.budgets):  # The smallest budgets need the kernels that take longest.
                _run(module, call, inputs, backend="triton", **_under(budget, call))


def _fault_of(module: ModuleType, call: Call, inputs: Inputs) -> str | None:
    expected = _run(module, call, inputs, backend="torch", **_under(math.inf, call))
    for budget in call.budgets:
        for may_retry in (True, False):
            try:
                results = _run(module, call, inputs, backend="triton", **_under(budget, call))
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
    inputs, calls = Inputs(rehearsal.model, rehearsal.tokens, device), [_tempered(call) for call in rehearsal.calls]
    # After a failure, Triton 3.6 leaves its mode for compiling in threads set in the context.
    contextvars.copy_context().run(_compile_side_by_side, module, calls, inputs)
    return next(filter(None, (_fault_of(module, call, inputs) for call in calls)), None)


def triton_fault(module: ModuleType, rehearsal: Rehearsal, device: torch.device) -> str | None:
    """Returns why Triton cannot run these calls correctly, or None if it can."""
    names = ", ".join(dict.fromkeys(call.function for call in rehearsal.calls))
    try:
        with announced(f"compiling and checking the kernels of {names}. Triton's cache keeps them for the next run"):
            return in_plain_torch(lambda: _first_fault(module, rehearsal, device), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # For example, the driver may be too old for this torch.
        return f"Triton could not be checked on this device ({describe(error)})"
