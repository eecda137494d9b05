"""One micro-batch of the FSDP engine, from its inputs to its outputs.

The model's own forward runs with its head deferred, which records its scale and softcap. The kernels then run as the
head's forward, before the model's forward returns, because only there has FSDP gathered the whole weight.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils, ulysses

from .._patch import Patch
from .._transformers.anchors import anchor_of, tied
from .._transformers.deferral import Deferral
from .._transformers.head_operands import Operands
from .._transformers.lazy_logits import LazyLogits, map_stand_ins, real
from .batches import LEAST_TEMPERATURE, refusing_gradient, score_options, setting
from .student_logits import Known, StudentLogits


class MicroBatch:
    """Its methods replace `prepare_model_inputs`, the model's forward and `prepare_model_outputs`, in this order."""

    def __init__(self, patch: Patch, model: Any, forward: Callable[..., Any]) -> None:
        self._patch, self._model, self._forward = patch, model, forward
        self._scores: dict[str, Tensor] | None = None
        self.has_plain_head = (
            False  # True once the logits have proved to be a product alone, with no scale, cap or bias.
        )

    def inputs(self, theirs: Any, engine: Any, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        self._engine = engine
        # verl's checks of `use_fused_kernels` are about its own fused head, which does not run.
        self._batch = batch = tensordict_utils.assign_non_tensor(micro_batch.copy(), use_fused_kernels=False)
        self._is_packed, self._distils = (
            setting(batch, "use_remove_padding", True),
            setting(batch, "distillation_use_topk"),
        )
        inputs, self._output_args = theirs(engine, batch)
        return inputs, self._output_args

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the model's outputs with an anchor in the place of the logits, for FSDP to put its hooks on."""
        # A loss function that is handed logits may read them after FSDP has freed the weight, so those must last.
        if (deferral := Deferral.begin_unlabelled(self._model, self._patch, lasts=self._distils)) is None:
            return self._forward(*args, **kwargs)
        try:
            outputs = self._forward(*args, **kwargs)
        finally:
            deferral.restore_head()

        def replaced(logits: LazyLogits) -> Tensor:
            anchor = self._score(logits) if logits is outputs.get("logits") and logits._real is None else None
            return real(logits, "the model returns its logits under another name") if anchor is None else anchor

        result = map_stand_ins(replaced, outputs)
        if self._scores is None:
            deferral.make_real("the model's outputs are no ModelOutput that holds its logits")
        deferral.report()
        return result

    def outputs(
        self,
        theirs: Any,
        engine: Any,
        output: Any,
        output_args: dict[str, Any],
        micro_batch: Any,
        logits_processor_func: Any,
    ) -> dict[str, Tensor]:
        if self._scores is None:  # The forward was declined, and has made real logits.
            return theirs(engine, output, output_args, self._batch, logits_processor_func)
        anchor = output.logits
        scores = {name: tied(score, anchor) if score.requires_grad else score for name, score in self._scores.items()}
        results = {}
        if self._distils:
            losses = logits_processor_func(student_logits=self._student_logits(scores, anchor), data=micro_batch)
            results = {name: value.squeeze(0) for name, value in losses.items()}
        if "logprobs" in scores:
            results["log_probs"] = scores["logprobs"]
        if "entropy" in scores:
            results["entropy"] = scores["entropy"]
        if "log_sum_sq_probs" in scores:
            results["sum_pi_squared"] = refusing_gradient(scores["log_sum_sq_probs"].exp())
        return {name: self._jagged(value) for name, value in results.items()}

    def _score(self, logits: LazyLogits) -> Tensor | None:
        """Runs the kernels, and returns the anchor of their results. Returns None if the head has declined."""
        if not self._is_packed:
            lengths = self._batch["input_ids"].offsets().diff()
            logits = logits[torch.arange(logits.shape[1], device=lengths.device) < lengths[:, None]]  # type: ignore[index]
        self._logits = logits = logits.reshape(-1, logits.shape[-1])
        projection, options = logits._projection, self._options()
        labels = None if setting(self._batch, "distillation_only") else self._output_args["input_ids_rmpad_rolled"]

        def compute(operands: Operands) -> Tensor:
            form = logits._form
            extras = operands.bias, operands.low_weight, form.bias, form.softcap
            is_whole = form.shape[-1] == len(operands.weight)
            self.has_plain_head = is_whole and form.scale == 1 and all(extra is None for extra in extras)
            result = projection.run("linear_logprobs", operands, logits._form, (labels,), options)
            self._scores = {name: value for name, value in vars(result).items() if value is not None}
            return anchor_of(*self._scores.values())

        if projection.operands is None:
            return projection.as_head(compute)
        return anchor_of(compute(projection.operands), *projection.operands)

    def _options(self) -> dict[str, Any]:
        asked = (setting(self._batch, flag) for flag in ("calculate_entropy", "calculate_sum_pi_squared"))
        options = score_options(self._patch, *asked)
        # No label is ignored, so there is nothing to gain from the host sync that finds such labels.
        options |= {"temperature": self._temperature(), "skip_ignored": False}
        if self._distils:
            ids = self._batch["teacher_ids"].values()
            self._ids = ulysses.slice_input_tensor(ids, dim=0) if self._engine.use_ulysses_sp else ids
            options |= {"ids": self._ids, "top_k": ids.shape[-1], "outputs": [*options["outputs"], "logsumexp"]}
        return options

    def _temperature(self) -> float | Tensor:
        """Returns one number, or one for each of this rank's tokens."""
        if not isinstance(given := self._batch["temperature"], Tensor):
            return max(float(given), LEAST_TEMPERATURE)
        if self._is_packed:
            return self._output_args["temperature_rmpad"].clamp(min=LEAST_TEMPERATURE)
        tokens, each = self._batch["input_ids"], self._output_args["temperature"].clamp(min=LEAST_TEMPERATURE)
        return each.repeat_interleave(tokens.offsets().diff(), output_size=len(tokens.values()))

    def _student_logits(self, scores: dict[str, Tensor], anchor: Tensor) -> StudentLogits:
        logits, temperature, projection = self._logits, self._temperature(), self._logits._projection
        projection.hand_over(anchor, {})
        divisor = temperature[:, None] if isinstance(temperature, Tensor) else temperature
        tempered = functools.cache(lambda: (logits / divisor).float()[None])  # type: ignore[operator]

        def compute(why: str) -> Tensor:
            projection.make_real(why)
            return tempered()

        fields = (scores[name][None] for name in ("id_logprobs", "top_ids", "top_logprobs"))
        known = Known(self._ids[None], *fields, scores["logsumexp"][None, :, None])  # type: ignore[call-arg]
        return StudentLogits.of(known, logits.shape[-1], compute)

    def _jagged(self, values: Tensor) -> Tensor:
        if self._is_packed:
            values = self._engine._gather_and_unpad_packed(values, self._output_args["pad_size"])
        return torch.nested.nested_tensor_from_jagged(values, self._batch["input_ids"].offsets())
