"""Lists the warm-up calls that launch every kernel a model's steps can need, and draws random inputs for them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.arguments import check_count
from .._common.errors import check_flags
from .._common.functions import FUNCTIONS
from .._common.operands import DTYPES

_LOGIT_SPREAD = 2.0
_METRICS = "divergence", "nll", "total_variation", "agreement"
PER_TOKEN = "temperature", "jsd_weight", "tv_weight", "ce_weight"
# Warm-up does not take these options: it chooses the backend, runs no collective and writes to no tensor of the
# caller's.
_NOT_REHEARSED = {"backend", "vocab_group", "vocab_start", "sequence_parallel", "reduce_hidden_grad", "weight_grad"}


@dataclasses.dataclass(frozen=True)
class Model:
    hidden_size: int
    vocab_size: int
    dtype: torch.dtype
    bias: bool
    frozen: bool
    padded_vocab_size: int
    teacher_hidden_size: int
    teacher_dtype: torch.dtype
    teacher_bias: bool
    ids: int
    support: int
    use_support: bool = False
    low_rank: int = 0
    low_rank_dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type == "bool":
                check_flags(**{name: value})
            if field.type == "torch.dtype" and value not in DTYPES:
                raise TypeError(f"{name} must be torch.bfloat16, torch.float16 or torch.float32, got {value!r}")
            if field.type == "int":
                least = {"ids": 0, "support": 0, "low_rank": 0, "padded_vocab_size": self.vocab_size}.get(name, 1)
                object.__setattr__(self, name, check_count(name, value, least))
        if self.use_support and not self.support:
            raise ValueError("use_support=True needs the width of a support, got support=0")

    @property
    def tokens(self) -> int:
        """A token count that exceeds the finite `budgets`, even though the kernels round those up to one tile."""
        return 200 + 2**16 // max(self.vocab_size, 64)

    @property
    def budgets(self) -> tuple[float, ...]:
        """Memory budgets that select the plans of longer batches.

        The first keeps all logits, the second fits chunks of whole rows, and the third fits only blocks of columns.
        """
        row_bytes = (self.vocab_size + 64) * self.dtype.itemsize * 8 // 7
        return math.inf, 160 * row_bytes, 64 * row_bytes


class Call(NamedTuple):
    function: str
    differentiated: tuple[str, ...]  # The result's fields to differentiate. Empty for a call without gradients.
    options: Mapping[str, Any]
    budgets: tuple[float, ...] = (math.inf,)
    sliced: bool = False  # The logits start one row into their storage, which changes their alignment.
    narrowed: bool = False  # The vocabulary is cut to a few hundred columns, so a budget of 0 makes few blocks.
    labelled: bool = True


class Rehearsal(NamedTuple):
    model: Model
    calls: list[Call]
    tokens: int


def _names(name: str, given: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list of names from {known}, got {given!r}")
    names = tuple(given)
    if unknown := [entry for entry in names if entry not in known]:
        raise ValueError(f"{name} may name {known}, got {unknown[0]!r}")
    return names


def rehearsed_keywords(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY} - _NOT_REHEARSED


def rehearsal_for(
    module: ModuleType, model: Model, functions: Any, differentiate: Any, options: Mapping[str, Any]
) -> Rehearsal:
    functions = _names("functions", functions, (*FUNCTIONS, "linear_loss"))
    functions = ["linear_logprobs" if name == "linear_loss" else name for name in functions]
    differentiate = _names("differentiate", differentiate, ("entropy", "logsumexp"))
    if not functions:
        raise ValueError(f"functions must name at least one of {FUNCTIONS}")
    keywords = {name: rehearsed_keywords(getattr(module, name)) for name in functions}
    if unknown := sorted(set(options).difference(*keywords.values())):
        raise TypeError(f"warm_up got the option {unknown[0]!r}, which it cannot pass to any of {tuple(keywords)}")

    calls = []
    for function, taken in keywords.items():
        own = {name: value for name, value in options.items() if name in taken}
        if len(keywords) > 1 and isinstance(own.get("outputs"), (tuple, list, set)):  # Each takes its own names.
            own["outputs"] = [name for name in own["outputs"] if (name in _METRICS) == (function == "linear_jsd")]
        calls += _calls_of(function, model, differentiate, own)
        if "top_k" in taken:  # Older kernels need labels.
            calls += _without_labels(calls[-1])
        if "differentiate" in taken and "entropy" in differentiate:  # A call that is told so takes other plans.
            hinted = _calls_of(function, model, differentiate, {**own, "differentiate": differentiate})
            calls += [call for call in hinted if call.differentiated]
    return Rehearsal(model, calls, model.tokens)


def _calls_of(function: str, model: Model, differentiate: tuple[str, ...], options: dict[str, Any]) -> list[Call]:
    given = [] if options.get("memory_budget") is None else [options["memory_budget"]]
    budgets = (math.inf,) if function == "token_logprobs" else (*model.budgets, *given)
    if function.endswith("logprobs"):
        options = {"outputs": tuple({"entropy", *differentiate}), **options}
        trained = [Call(function, ("logprobs", *differentiate), options, budgets)]
        has_tail = isinstance(options["outputs"], (tuple, list, set)) and "tail_logprob" in options["outputs"]
        wanted = {"id_logprobs": model.ids, "top_logprobs": options.get("top_k") is not None, "tail_logprob": has_tail}
        for name in filter(wanted.get, wanted):
            trained.append(Call(function, ("logprobs", name, *differentiate), options, budgets))
    else:
        # A mean whose budget is too small for token chunks launches the same kernels as a per-token loss.
        per_token = {**options, "reduction": "none", "num_items_in_batch": None}
        trained = [Call(function, ("loss",), options, budgets), Call(function, ("loss",), per_token, budgets[2:])]
    # A very long batch sums dW over several spans of rows.
    if function == "linear_logprobs" and (model.low_rank or not model.frozen):
        trained.append(trained[0]._replace(budgets=(0,), narrowed=True))
    calls = [*trained, Call(function, (), options, budgets)]
    if function == "token_logprobs" and model.padded_vocab_size * model.dtype.itemsize % 16:
        calls += [call._replace(sliced=True) for call in calls]  # Triton compiles for each alignment.
    return calls


def _without_labels(call: Call) -> list[Call]:
    """Returns the same call without labels, which writes other outputs, if it still asks for something."""
    outputs = call.options["outputs"]
    if not isinstance(outputs, (tuple, list, set)):
        return []
    outputs = [name for name in outputs if name not in ("logprobs", "is_top1")]
    if not outputs and call.options.get("top_k") is None:
        return []
    return [Call(call.function, (), {**call.options, "outputs": outputs}, labelled=False)]


def self_check(functions: Iterable[str] = FUNCTIONS, dtype: torch.dtype = torch.bfloat16) -> Rehearsal:
    """Lists one forward and backward of each function, with default options on a small head."""
    model = Model(64, 1040, dtype, False, False, 1040, 64, dtype, False, 0, 0)
    calls = [Call(name, ("logprobs" if name.endswith("logprobs") else "loss",), {}) for name in functions]
    return Rehearsal(model, calls, 48)


class Inputs:
    """Random inputs, drawn on first use. They have their own generator, so the caller's random state is kept."""

    def __init__(self, model: Model, tokens: int, device: torch.device) -> None:
        self.model, self.tokens, self.device = model, tokens, device
        self._generator = torch.Generator(device).manual_seed(0)

    def _normal(self, *shape: int, dtype: torch.dtype, spread: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(0, spread, generator=self._generator)

    def _head(self, width: int, dtype: torch.dtype, bias: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        rows = self.model.padded_vocab_size
        hidden = self._normal(self.tokens, width, dtype=dtype)
        weight = self._normal(rows, width, dtype=dtype, spread=_LOGIT_SPREAD / math.sqrt(width))
        return hidden, weight, self._normal(rows, dtype=dtype) if bias else None

    @functools.cached_property
    def student(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._head(self.model.hidden_size, self.model.dtype, self.model.bias)

    @functools.cached_property
    def teacher(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._head(self.model.teacher_hidden_size, self.model.teacher_dtype, self.model.teacher_bias)

    @functools.cached_property
    def low_rank(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._head(self.model.low_rank, self.model.low_rank_dtype, False)

    @functools.cached_property
    def logits(self) -> Tensor:
        return self._normal(self.tokens, self.model.padded_vocab_size, dtype=self.model.dtype, spread=_LOGIT_SPREAD)

    @functools.cached_property
    def columns(self) -> Tensor:
        """Random token ids, `[tokens, K]`. The labels are the first column, and `ids` and `support` the first few."""
        shape = (self.tokens, max(self.model.ids, self.model.support, 1))
        return torch.randint(self.model.vocab_size, shape, generator=self._generator, device=self.device)

    @property
    def scored(self) -> Tensor:
        return torch.arange(self.tokens, device=self.device) % 16 != 1

    def arguments(self, call: Call) -> tuple[list[Tensor], dict[str, Any], dict[str, Tensor]]:
        """Returns the positional arguments, all the keywords, and the leaves among them that get a gradient."""
        model, trains = self.model, bool(call.differentiated)
        vocab = min(model.vocab_size, 256 + model.vocab_size % 256) if call.narrowed else model.vocab_size
        keywords: dict[str, Any] = {"vocab_size": vocab, **call.options}
        for name in (name for name in PER_TOKEN if torch.is_tensor(keywords.get(name))):
            keywords[name] = torch.linspace(0.75, 1.25, self.tokens, device=self.device)
        if call.narrowed and keywords.get("top_k") is not None:
            keywords["top_k"] = min(keywords["top_k"], vocab)
        columns = self.columns % vocab
        leaves: dict[str, Tensor] = {}

        def leaf(name: str, values: Tensor, learns: bool = True) -> Tensor:
            return leaves.setdefault(name, values.detach().requires_grad_()) if trains and learns else values

        if call.function == "token_logprobs":
            logits, offset = leaf("logits", self.logits), int(call.sliced)
            # We copy the logits because `inplace_backward` would overwrite them.
            positional = [torch.cat([logits[:offset], logits])[offset:]]
        else:
            hidden, weight, bias = self.student
            positional = [leaf("hidden", hidden), leaf("weight", weight, not model.frozen)]
            keywords["bias"] = None if bias is None else leaf("bias", bias, not model.frozen)
            if model.low_rank:
                keywords["low_rank"] = leaf("low_hidden", self.low_rank[0]), leaf("low_weight", self.low_rank[1])
        # Triton compiles other token-listing kernels for int32 labels and for a missing mask. The call without
        # gradients covers both.
        if call.function == "linear_jsd":
            return positional, keywords | self._distillation(call, columns[:, 0]), leaves
        if call.function.endswith("logprobs"):
            widths = {"ids": model.ids, "support": model.support if call.labelled or model.ids else 0}
            keywords |= {name: columns[:, :width].contiguous() for name, width in widths.items() if width}
            if model.use_support and widths["support"]:
                keywords["use_support"] = torch.arange(self.tokens, device=self.device) % 2 == 0
        if not call.labelled:
            return positional, keywords, leaves
        return [*positional, self._labels(call, columns[:, 0])], keywords, leaves

    def _labels(self, call: Call, columns: Tensor) -> Tensor:
        ignore_index = call.options.get("ignore_index", -100)
        # The labels may be int32. Any other `ignore_index` marks no label, and the function says if it is bad.
        fits = isinstance(ignore_index, numbers.Integral) and abs(int(ignore_index)) < 2**31
        labels = torch.where(self.scored, columns, int(ignore_index) if fits else columns)
        return labels if call.differentiated else labels.int()

    def _distillation(self, call: Call, columns: Tensor) -> dict[str, Any]:
        """Returns the teacher's tensors, the mask and any labels."""
        keywords: dict[str, Any] = {"mask": self.scored if call.differentiated else None}
        if torch.is_tensor(given := call.options.get("teacher_logits")):
            keywords["teacher_logits"] = self.logits.to(given.dtype)
        else:
            keywords |= dict(zip(("teacher_hidden", "teacher_weight", "teacher_bias"), self.teacher))
        weight = call.options.get("ce_weight", 0)
        if "labels" in call.options or "nll" in call.options.get("outputs", ()) or torch.is_tensor(weight) or weight:
            keywords["labels"] = self._labels(call, columns)
        return keywords
