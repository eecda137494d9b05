"""One micro-batch of the FSDP engine, whose model returns `Logits`, from its inputs to its outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils, ulysses

from .._logits import is_deferred, is_plain_product, linear_function, token_scores
from .._patching.patch import Patch
from .batches import LEAST_TEMPERATURE, refusing_gradient, score_options, setting


class MicroBatch:
    """Its methods replace `prepare_model_inputs` and `prepare_model_outputs`."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch
        self.has_plain_head = False  # The logits have proved to be a product alone, with no scale, cap or bias.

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

    def outputs(
        self,
        theirs: Any,
        engine: Any,
        output: Any,
        output_args: dict[str, Any],
        micro_batch: Any,
        logits_processor_func: Any,
    ) -> dict[str, Tensor]:
        if not is_deferred(logits := output.logits):  # The forward was declined, and has made dense logits.
            return theirs(engine, output, output_args, self._batch, logits_processor_func)
        self.has_plain_head = is_plain_product(logits)
        if not self._is_packed:
            lengths = self._batch["input_ids"].offsets().diff()
            logits = logits[torch.arange(logits.shape[1], device=lengths.device) < lengths[:, None]]
        logits, temperature = logits.reshape(-1, logits.shape[-1]), self._temperature()
        labels = None if setting(self._batch, "distillation_only") else output_args["input_ids_rmpad_rolled"]
        asked = (setting(self._batch, flag) for flag in ("calculate_entropy", "calculate_sum_pi_squared"))
        options, results = score_options(self._patch, *asked), {}
        if self._distils:
            logits = logits.float() / (temperature[:, None] if isinstance(temperature, Tensor) else temperature)
            ids = self._batch["teacher_ids"].values()
            ids = ulysses.slice_input_tensor(ids, dim=0) if engine.use_ulysses_sp else ids
            if (scores := token_scores(logits, labels, ids.long(), options["outputs"])) is None:
                return theirs(engine, output, output_args, self._batch, logits_processor_func)
            losses = logits_processor_func(student_logits=logits[None], data=micro_batch)
            results = {name: value.squeeze(0) for name, value in losses.items()}
        else:
            # No label is ignored, so there is nothing to gain from the host sync that finds such labels.
            options |= {"temperature": temperature, "skip_ignored": False}
            found = vars(linear_function("linear_logprobs", logits, labels, **options))
            scores = {name: value for name, value in found.items() if value is not None}
        if "logprobs" in scores:
            results["log_probs"] = scores["logprobs"]
        if "entropy" in scores:
            results["entropy"] = scores["entropy"]
        if "log_sum_sq_probs" in scores:
            results["sum_pi_squared"] = refusing_gradient(scores["log_sum_sq_probs"].exp())
        return {name: self._jagged(value) for name, value in results.items()}

    def _temperature(self) -> float | Tensor:
        """Returns one number, or one for each of this rank's tokens."""
        if not isinstance(given := self._batch["temperature"], Tensor):
            return max(float(given), LEAST_TEMPERATURE)
        if self._is_packed:
            return self._output_args["temperature_rmpad"].clamp(min=LEAST_TEMPERATURE)
        tokens, each = self._batch["input_ids"], self._output_args["temperature"].clamp(min=LEAST_TEMPERATURE)
        return each.repeat_interleave(tokens.offsets().diff(), output_size=len(tokens.values()))

    def _jagged(self, values: Tensor) -> Tensor:
        if self._is_packed:
            values = self._engine._gather_and_unpad_packed(values, self._output_args["pad_size"])
        return torch.nested.nested_tensor_from_jagged(values, self._batch["input_ids"].offsets())


def in_chunks(
    patch: Patch, theirs: Callable[..., Tensor], logits: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """With `use_chunked_topk` verl would read the logits a few rows at a time."""
    if is_deferred(logits):
        return logits.log_softmax(-1).gather(-1, topk_ids)
    return theirs(logits, topk_ids, *args, **kwargs)
