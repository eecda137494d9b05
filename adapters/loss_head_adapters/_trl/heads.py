"""Our replacements for TRL's functions. Each method takes the original function, then that function's arguments."""

from __future__ import annotations

import contextvars
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._common.old_gpus import SLOWER, has_old_gpus
from .._common.operands import Modes, operand_fault, transform_fault
from .._logits import IGNORED, Logits, Operands, is_deferred, kept_gathered
from .._patching.compiling import needs_whole_graph
from .._patching.patch import Patch
from .adapted_heads import AdaptedWeight, refusal
from .one_pass import scores_in_one_pass

_Stock = Callable[..., Any]
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_ONE_PASS_OUTPUTS = {"log_probs", "entropy", "is_top1"}
_NO_KERNEL = "TRL uses no kernel for these logits, as on the CPU or with several indices a token"

# This is True while SFT computes its plain loss. DFT calls the head with the same arguments but weights the tokens, so
# only the trainer can tell the two apart.
_summed = contextvars.ContextVar("summed", default=False)
# This is True while GRPO computes a loss with an entropy bonus. Without a bonus it asks for the entropy too, to log it.
_entropy_bonus = contextvars.ContextVar("entropy_bonus", default=False)
# This is True inside a declined call. TRL's distillation loss goes on to call its Function, which is the same call.
_is_declined = contextvars.ContextVar("is_declined", default=False)


class Heads:
    def __init__(self, patch: Patch) -> None:
        self._patch, self._kernels, self._gather = patch, patch.loaded.kernels, _gathering_context()
        self._trl_kernels = sys.modules.get("trl.kernels.chunked_logprob")  # TRL has no Triton head before 1.15.

    def run_stock(self, why: str, theirs: _Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Declines a call that sets a parameter which we do not know."""
        if any(isinstance(value, AdaptedWeight) for value in (*args, *kwargs.values())):
            raise refusal(why)
        if not _is_inside_declined_call():
            self._patch.decline(why)
        return _call_with(_is_declined, True, theirs, *args, **kwargs)

    def sft_loss(self, theirs: _Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return _call_with(_summed, trainer.args.loss_type == "nll", theirs, trainer, *args, **kwargs)

    def grpo_loss(self, theirs: _Stock, *args: Any, **kwargs: Any) -> Any:
        has_bonus = self._kernels.takes("differentiate") and getattr(args[0], "_entropy_bonus_enabled", False)
        return _call_with(_entropy_bonus, has_bonus, theirs, *args, **kwargs)

    def drops_ignored_rows(self, theirs: _Stock, device: torch.device, *args: Any, **kwargs: Any) -> bool:
        """Replaces `_use_triton`, so that TRL always drops ignored rows before it calls us.

        Without Triton it would pass them unmarked, and their zero gradient would make SFT project a second time.
        In a whole graph TRL decides, because dropping rows makes a shape depend on the data.
        """
        return (device.type in ("cpu", "cuda", "xpu") and not needs_whole_graph()) or theirs(device, *args, **kwargs)

    def takes_logits(self, theirs: _Stock, *args: Any, **kwargs: Any) -> bool:
        """Wraps `_supports_trl_loss_kernel`, to count the logits that TRL never hands to a kernel."""
        is_supported = theirs(*args, **kwargs)
        if not is_supported and (is_compiling() or not any(map(is_deferred, args))):
            self._patch.decline(_NO_KERNEL, warn=False)
        return is_supported

    def logprobs(
        self,
        theirs: _Stock,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = _OUTPUTS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        softcap = final_logit_softcapping
        if self._declines([hidden, weight, bias], [temperature, softcap, logit_scale]):
            options = (temperature, chunk_size, softcap, logit_scale, outputs, support_ids, score_ids, vocab_size)
            return theirs(hidden, weight, bias, targets, *options)
        if vocab_size is not None:  # TRL leaves a padded column out of a support, and the kernels would refuse it.
            support_ids, score_ids = (
                ids if ids is None else ids.masked_fill(ids >= vocab_size, -1) for ids in (support_ids, score_ids)
            )
        head = self._whole_head(hidden, weight, bias)
        common = self._options(temperature, softcap, logit_scale)
        common.update(labels=targets, vocab_size=vocab_size, skip_ignored=False)  # TRL has dropped the ignored rows.
        # "auto" adds nothing to the kernels' default in a graph or without a gradient, and ours is larger.
        is_fixed, budget = is_compiling() or not torch.is_grad_enabled(), self._patch.options.memory_budget
        if budget is None or (budget == "auto" and is_fixed):
            common["memory_budget"] = _budget_without_head_gradient(*head[:3])
        plain = support_ids is None and score_ids is None and _ONE_PASS_OUTPUTS.issuperset(outputs)
        # One pass compares the upstream gradient on the host, which a graph cannot do.
        if plain and not is_compiling() and _summed.get() and torch.is_grad_enabled():
            scores = scores_in_one_pass(self._patch, head, common)
        else:
            names = [name for name in _OUTPUTS if name in outputs]
            if not is_compiling() and _entropy_bonus.get():
                common["differentiate"] = ("entropy",)
            scores = self._patch.run(
                "linear_logprobs",
                *head[:2],
                **head.keywords(),
                outputs=names,
                support=support_ids,
                ids=score_ids,
                **common,
            )
        logprobs, id_logprobs = scores.logprobs, scores.id_logprobs
        # TRL multiplies the scores outside the support by zero, which would turn -inf into NaN.
        if support_ids is not None:
            logprobs, id_logprobs = (
                s if s is None else s.masked_fill(s.isneginf(), 0) for s in (logprobs, id_logprobs)
            )
        return logprobs, *(getattr(scores, name) if name in outputs else None for name in _OUTPUTS), id_logprobs

    def chunked_loss(
        self,
        theirs: _Stock,
        hidden_states: Tensor,
        lm_head_weight: Tensor,
        chunk_size: int,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logit_scale: float = 1.0,
        final_logit_softcapping: float | None = None,
        lm_head_bias: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Replaces `chunked_nll` of TRL 1.4 to 1.14. Returns the loss, two sums for metrics, and the token count."""
        hidden, softcap = hidden_states, final_logit_softcapping
        # Without labels, TRL raises its own error.
        if (labels is None and shift_labels is None) or self._declines(
            [hidden, lm_head_weight, lm_head_bias], [softcap, logit_scale]
        ):
            options = labels, shift_labels, num_items_in_batch, logit_scale, softcap, lm_head_bias
            return theirs(hidden, lm_head_weight, chunk_size, *options)
        if shift_labels is None:
            assert labels is not None
            hidden, shift_labels = hidden[..., :-1, :], labels[..., 1:]
        head = self._whole_head(hidden, lm_head_weight, lm_head_bias)
        head = head._replace(hidden=head.hidden.to(head.weight.device))  # Later releases of TRL do this themselves.
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(head.hidden.device)
        result = self._patch.run(
            "linear_cross_entropy",
            head.hidden,
            head.weight,
            labels=shift_labels.to(head.hidden.device),
            **head.keywords(),
            num_items_in_batch=num_items_in_batch,
            **self._options(1.0, softcap, logit_scale),
        )
        scores = result.per_token
        results = result.loss, scores.is_top1.sum().float(), scores.entropy.sum(), result.num_tokens
        return tuple(value.to(hidden.device) for value in results)

    def from_logits(
        self, theirs: _Stock, logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(logits, Logits) and self._declines([logits], [temperature]):
            return theirs(logits, index, temperature, row_mask)
        labels = index if row_mask is None else index.masked_fill(row_mask == 0, IGNORED)
        scores = self._patch.run("token_logprobs", logits, labels=labels, temperature=temperature, is_head=False)
        return scores.logprobs, scores.entropy

    def divergence(
        self,
        theirs: _Stock,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float = 1.0,
        student_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_final_logit_softcapping: float | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        tensors = [student_hidden, student_weight, student_bias, teacher_hidden, teacher_weight, teacher_bias]
        numbers = [temperature, student_logit_scale, student_final_logit_softcapping]
        numbers += [teacher_logit_scale, teacher_final_logit_softcapping]
        if self._declines(tensors, numbers):
            return theirs(*tensors, beta, *numbers, vocab_size)
        # A graph counts the call on its mask, so there it needs one.
        mask = student_hidden.new_ones(student_hidden.shape[:-1], dtype=torch.bool) if is_compiling() else None
        result = self._jsd(tensors, numbers, mask, beta=beta, reduction="none", vocab_size=vocab_size)
        return result.loss, result.entropy

    def divergence_loss(
        self,
        theirs: _Stock,
        student_hidden_states: Tensor,
        teacher_hidden_states: Tensor,
        student_lm_head_weight: Tensor,
        teacher_lm_head_weight: Tensor,
        completion_mask: Tensor,
        beta: float,
        num_items_in_batch: Tensor | int | None = None,
        student_lm_head_bias: Tensor | None = None,
        teacher_lm_head_bias: Tensor | None = None,
        student_logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_final_logit_softcapping: float | None = None,
        temperature: float = 1.0,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Replaces the whole loss. TRL uses only its mean, so the kernels can form the gradients in one pass."""
        hidden = student_hidden_states, teacher_hidden_states
        weights = [_unsharded(weight) for weight in (student_lm_head_weight, teacher_lm_head_weight)]
        biases = [_unsharded(bias) for bias in (student_lm_head_bias, teacher_lm_head_bias)]
        scales = student_logit_scale, teacher_logit_scale
        softcaps = student_final_logit_softcapping, teacher_final_logit_softcapping
        tensors = [hidden[0], weights[0], biases[0], hidden[1], weights[1], biases[1]]
        numbers = [temperature, scales[0], softcaps[0], scales[1], softcaps[1]]
        # TRL's own loss goes on to call `divergence`, which declines the call, so that it is counted once.
        if _fault(tensors, numbers) or self._is_slower(tensors):
            counted = completion_mask, beta, num_items_in_batch
            return theirs(*hidden, *weights, *counted, *biases, *scales, *softcaps, temperature, vocab_size)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(hidden[0].device)
        options = {"beta": beta, "num_items_in_batch": num_items_in_batch, "vocab_size": vocab_size}
        result = self._jsd(tensors, numbers, completion_mask != 0, **options)
        return result.loss, result.entropy * result.num_tokens, result.num_tokens

    def _jsd(self, tensors: list[Any], numbers: list[Any], mask: Any, **options: Any) -> Any:
        student, teacher = self._whole_head(*tensors[:3]), self._whole_head(*tensors[3:]).without_low_rank()
        temperature, scale, softcap, teacher_scale, teacher_softcap = numbers
        options |= self._options(temperature, softcap, scale)
        options |= {"teacher_logit_scale": teacher_scale, "teacher_softcap": teacher_softcap}
        options |= {**student.keywords(), "teacher_bias": teacher.bias}
        return self._patch.run("linear_jsd", *student[:2], *teacher[:2], mask=mask, **options)

    def _options(self, temperature: float, softcap: float | None, scale: float) -> dict[str, Any]:
        return {"temperature": temperature, "softcap": softcap, "logit_scale": scale}

    def _declines(self, tensors: list[Any], numbers: list[Any]) -> bool:
        if _is_inside_declined_call():
            return True
        fault = _fault(tensors, numbers) or (SLOWER if self._is_slower(tensors) else None)
        if fault is not None:
            self._patch.decline(fault)
        return fault is not None

    def _is_slower(self, tensors: list[Any]) -> bool:
        """Returns whether TRL's Triton kernels would take this call, where ours cannot. They take no adapted head."""
        if not has_old_gpus() or self._trl_kernels is None or not self._trl_kernels._use_triton(tensors[0].device):
            return False
        return not any(isinstance(tensor, AdaptedWeight) for tensor in tensors)

    def _whole_head(self, hidden: Tensor, weight: Any, bias: Any) -> Operands:
        """Returns the operands in the dtype that TRL would use. A sharded head stays gathered until backward ends."""
        if isinstance(weight, AdaptedWeight):
            return weight.operands(hidden, self._patch)
        # The head stays gathered for backward, so that no rank can wait for a gather that another rank skips.
        with self._gather(weight, bias):
            weight, bias = kept_gathered(weight), kept_gathered(bias)
        if torch.is_autocast_enabled(hidden.device.type) or weight.dtype == hidden.dtype:
            return Operands(hidden, weight, bias)
        # `cast_lm_head_to_fp32` casts 16-bit states to FP32 to get FP32 logits. The kernels give those from 16-bit
        # operands too, so we undo the cast if no bits are lost. A graph cannot branch on that, and widens the head.
        if (
            hidden.dtype == torch.float32
            and not is_compiling()
            and torch.equal(narrow := hidden.to(weight.dtype), hidden)
        ):
            return Operands(narrow, weight, bias)
        return Operands(hidden, weight.to(hidden.dtype), bias)


def _fault(tensors: list[Any], numbers: list[Any]) -> str | None:
    """Returns why TRL's own head must take this call. Raises if it cannot, because the head has an adapter."""
    plain = [tensor for tensor in tensors if not isinstance(tensor, AdaptedWeight)]
    fault = operand_fault(*plain) or transform_fault(*numbers)
    if fault is not None and len(plain) < len(tensors):
        raise refusal(fault)
    return fault


def _is_inside_declined_call() -> bool:
    return not is_compiling() and _is_declined.get()


def _gathering_context() -> Callable[..., AbstractContextManager[Any]]:
    """Returns TRL's context that gathers a head under ZeRO-3. It has had two names, and came with TRL 1.6."""
    names = vars(importlib.import_module("trl.trainer.sft_trainer")) | vars(sys.modules["trl.trainer.utils"])
    return names.get("maybe_gather_lm_head_ctx") or names.get("_maybe_gather_lm_head_ctx", lambda *_: nullcontext())


def _call_with(flag: contextvars.ContextVar[bool], value: bool, theirs: _Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Sets the flag for the length of one call. A whole graph cannot trace that, so there the flag stays False."""
    if needs_whole_graph():
        return theirs(*args, **kwargs)
    token = flag.set(value)
    try:
        return theirs(*args, **kwargs)
    finally:
        flag.reset(token)


def _budget_without_head_gradient(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> int | None:
    """Returns the memory budget for a frozen head, or None for the kernels' default.

    The budget is TRL's own tile of 4096 by 32768, plus most of the 0.5 GiB by which we may exceed TRL's memory. The
    kernels' default would triple the launches, and a LoRA step is bound by the host. If autocast has to copy the head,
    that copy already takes the extra memory.
    """
    learns = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    if learns or Modes.now(hidden.device).autocast not in (None, weight.dtype):
        return None
    rows = 4096 if is_compiling() else min(len(hidden), 4096)  # A budget is a constant of its graph.
    return rows * 32768 * weight.element_size() + 448 * 2**20


def _unsharded(parameter: Any) -> Any:
    """Gathers a parameter that FSDP2 has sharded. Outside the head's own forward it is a DTensor."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
