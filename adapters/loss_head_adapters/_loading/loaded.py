"""What `load` returns: the functions, bound to the backend that works."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Literal

import torch

from .._common.compiler import constant_result
from .._common.device import current_device, device_type, expects_triton, gpu_fault
from .._common.errors import LoadError, warn_of_fallback
from .._common.functions import FUNCTIONS
from .._warmup.first_call import dtype_of_call, kind_of_call, rehearsal_of_call, rows_of_call
from .._warmup.rehearsal import Model, Rehearsal, rehearsal_for, self_check
from .._warmup.warm_up import check_options, in_plain_torch, triton_fault
from .builds import Found, Source
from .keywords import later_keywords, too_old, without_later_keywords


class Kernels:
    """The functions of `loss_head`, whose `help()` has their arguments.

    Here `backend="auto"` means the backend that `load` chose, or torch once a check of the Triton kernels has failed.
    """

    def __init__(self, module: ModuleType, owner: Loaded) -> None:
        self._module, self._owner = module, owner
        self._later = later_keywords(module)
        self._later_in = {name: later_keywords(module, [name]) for name in FUNCTIONS}

    def takes(self, keyword: str) -> bool:
        """Returns False for a keyword that was added to the functions after this revision."""
        return keyword not in self._later

    def understood(self, options: dict[str, Any]) -> dict[str, Any]:
        """Returns the options in a form that this revision takes, or raises `LoadError` with the one that it lacks."""
        return without_later_keywords(options, self._later, self._owner.revision) if self._later else options

    def _call(self, name: str, args: tuple[Any, ...], backend: str, options: dict[str, Any]) -> Any:
        # `linear_loss` has the first three arguments of `linear_logprobs`, its keywords and its kernels.
        checked = ("linear_logprobs", args[:3]) if name == "linear_loss" else (name, args)
        if later := self._later_in[checked[0]]:
            options = without_later_keywords(options, later, self._owner.revision)
        if backend in ("auto", "triton"):
            backend = self._owner._checked_backend(backend, *checked, options)
        try:
            return getattr(self._module, name)(*args, backend=backend, **options)
        except TypeError as error:
            if not self._later:
                raise
            raise TypeError(f"{error}. Revision {self._owner.revision} is old, and a newer one may take this") from None

    def token_logprobs(self, *args: Any, backend: str = "auto", **options: Any) -> Any:
        return self._call("token_logprobs", args, backend, options)

    def linear_logprobs(self, *args: Any, backend: str = "auto", **options: Any) -> Any:
        return self._call("linear_logprobs", args, backend, options)

    def linear_cross_entropy(self, *args: Any, backend: str = "auto", **options: Any) -> Any:
        return self._call("linear_cross_entropy", args, backend, options)

    def linear_jsd(self, *args: Any, backend: str = "auto", **options: Any) -> Any:
        return self._call("linear_jsd", args, backend, options)

    def linear_loss(self, *args: Any, backend: str = "auto", **options: Any) -> Any:
        if not hasattr(self._module, "linear_loss"):
            raise too_old(self._owner.revision, "linear_loss")
        return self._call("linear_loss", args, backend, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, "kernels")


class Loaded:
    """The result of `load`.

    Copying it returns the same object. Unpickling it loads the same revision again, or raises.
    """

    def __init__(self, found: Found, find_again: Callable[[], Found], strict: bool, warm_up: bool) -> None:
        self._found, self._find_again, self._strict, self._checks = found, find_again, strict, warm_up
        self._kernels, self._auto = Kernels(found.module, self), "torch"
        self._device_type = device_type()
        self._fault: str | None = None
        self._checked: set[Any] = set()  # These are the kinds of call that need no further check.
        self._checking = threading.Lock()
        # A graph has no real call to start a check, so a function is checked at its defaults when it is traced.
        self._check_when_traced = constant_result(lambda *args: self._check_defaults(*args) if self._checks else None)
        if not expects_triton():
            return
        # With "auto" the kernels would themselves fall back on a device that Triton cannot serve.
        self._auto = "triton" if strict or self._device_type == "cpu" else "auto"
        if importlib.util.find_spec("triton") is None:
            self._fall_back("Triton is not installed")
        elif warm_up:
            self._fall_back(gpu_fault())

    @property
    def kernels(self) -> Kernels:
        """`token_logprobs`, `linear_logprobs`, `linear_cross_entropy`, `linear_jsd` and `linear_loss`."""
        return self._kernels

    @property
    def source(self) -> Source:
        return self._found.source

    @property
    def revision(self) -> str:
        """A Hub commit, or for the bundled copy "bundled-" and a digest of its source."""
        return self._found.revision

    @property
    def backend(self) -> Literal["triton", "torch"]:
        """The backend of the next call. A function's first call turns it to "torch" if Triton fails its check."""
        if torch.compiler.is_compiling():
            self._check_when_traced()
        return "torch" if self._auto == "torch" else "triton"

    def backend_for(self, rows: torch.Tensor) -> Literal["triton", "torch"]:
        """Returns the backend of the next call on these hidden states or logits."""
        return "torch" if self._is_beside_gpu(rows) else self.backend

    def _is_beside_gpu(self, rows: torch.Tensor) -> bool:
        """Tensors on the CPU take the torch backend, which is no fallback, even in a process that has a GPU."""
        return rows.is_cpu and self._device_type != "cpu"

    def warm_up(
        self,
        hidden_size: int,
        vocab_size: int,
        dtype: torch.dtype = torch.bfloat16,
        *,
        functions: Iterable[str] = FUNCTIONS,
        bias: bool = False,
        frozen: bool = False,
        padded_vocab_size: int | None = None,
        teacher_hidden_size: int | None = None,
        teacher_dtype: torch.dtype | None = None,
        teacher_bias: bool = False,
        ids: int = 0,
        support: int = 0,
        use_support: bool = False,
        low_rank: int = 0,
        low_rank_dtype: torch.dtype | None = None,
        differentiate: Iterable[str] = (),
        **options: Any,
    ) -> None:
        """Compiles every kernel that a model's steps can launch, at any token count, and checks them all now.

        Args:
            dtype: The dtype of the GEMMs, which is autocast's if that will be on. For `token_logprobs`, the logits'.
            functions: The names of the functions that will be called. "linear_logprobs" also covers `linear_loss`.
            bias: Whether the head has a bias.
            frozen: Whether the head gets no gradient, as under LoRA.
            padded_vocab_size: The head's rows, if they are more than `vocab_size`.
            teacher_hidden_size: The teacher's width in `linear_jsd`. The default is the student's.
            teacher_dtype: The teacher's dtype. The default is the student's.
            teacher_bias: Whether the teacher's head has a bias.
            ids: How many `ids` a token will have.
            support: The width of `support`.
            use_support: Whether the calls will have a `use_support`.
            low_rank: The rank of a low-rank term, whose two factors learn.
            low_rank_dtype: The factors' dtype, which is autocast's if that will be on. The default is `dtype`.
            differentiate: "entropy" or "logsumexp", if the loss will depend on them.
            options: Keywords of the calls, such as `softcap`, `outputs`, `top_k` or `beta`. Each goes to the functions
                that take it. A tensor as `temperature`, or as a weight of `linear_jsd`, stands for any with a value for
                each token, and a tensor as `teacher_logits` for any of its dtype.
        """
        model = Model(
            *(hidden_size, vocab_size, dtype, bias, frozen),
            padded_vocab_size=vocab_size if padded_vocab_size is None else padded_vocab_size,
            teacher_hidden_size=hidden_size if teacher_hidden_size is None else teacher_hidden_size,
            teacher_dtype=dtype if teacher_dtype is None else teacher_dtype,
            teacher_bias=teacher_bias,
            ids=ids,
            support=support,
            use_support=use_support,
            low_rank=low_rank,
            low_rank_dtype=dtype if low_rank_dtype is None else low_rank_dtype,
        )
        tensors = {"use_support": model.use_support or None, "low_rank": model.low_rank or None}
        self._kernels.understood(tensors)  # The rehearsal draws these itself, so they are only checked here.
        options = self._kernels.understood(options)
        rehearsal = rehearsal_for(self._found.module, model, functions, differentiate, options)
        check_options(self._found.module, rehearsal)
        if self.backend == "triton":
            device = current_device()
            self._check(rehearsal, device, *(("warmed up", call.function, dtype) for call in rehearsal.calls))
            if device.type != "cpu":  # NCCL and vLLM allocate outside torch's pool, so the driver gets the memory back.
                in_plain_torch(torch.get_device_module(device).empty_cache, device)

    def _checked_backend(self, asked: str, function: str, args: tuple[Any, ...], options: dict[str, Any]) -> str:
        """Returns the backend of a call that asks for "auto" or "triton". The first of each kind waits for a check."""
        rows = rows_of_call(args, options)
        if asked == "auto" and rows is not None and self._is_beside_gpu(rows):
            return "torch"
        if self._checks and rows is not None and rows.device.type == self._device_type:
            if torch.compiler.is_compiling():
                self._check_when_traced((function,), dtype_of_call(rows))
            elif self._auto != "torch" and ("warmed up", function, dtype_of_call(rows)) not in self._checked:
                kind = kind_of_call(function, rows, args, options)
                # A check waits for the GPU, which the capture of a CUDA graph forbids. The calls before it had one.
                if kind not in self._checked and not (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
                    self._check(rehearsal_of_call(self._found.module, function, args, options), rows.device, kind)
        if asked == "triton" and self._fault is not None:
            raise LoadError(f"backend='triton' cannot serve: {self._fault}")
        return self._auto if asked == "auto" else asked

    def _check_defaults(self, functions: tuple[str, ...] = FUNCTIONS, dtype: torch.dtype = torch.bfloat16) -> None:
        """Checks each of these functions with its default options, whether or not the program will call it."""
        unchecked = [name for name in functions if (name, dtype) not in self._checked]
        if self._auto != "torch" and unchecked:
            self._check(self_check(unchecked, dtype), current_device(), *((name, dtype) for name in unchecked))

    def _check(self, rehearsal: Rehearsal, device: torch.device, *covered: Any) -> None:
        with self._checking:  # DataParallel calls from several threads.
            if self._auto != "torch":
                self._fall_back(triton_fault(self._found.module, rehearsal, device))
                self._checked.update(covered)

    def _fall_back(self, fault: str | None) -> None:
        if fault is None:
            return
        if self._strict:
            raise LoadError(f"Triton cannot serve: {fault}. strict=True does not allow the torch backend")
        self._auto, self._fault = "torch", fault
        warn_of_fallback(f"loss-head is using its slower torch backend: {fault}. `loss-head doctor` may say more")

    def __repr__(self) -> str:
        return f"Loaded(source={self.source!r}, revision={self.revision!r}, backend={self.backend!r})"

    def __copy__(self) -> Loaded:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Loaded:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the request to load, because another process cannot import a Hub module by name."""
        return _load_again, (self._find_again, self._strict, self._checks, self._fault)


def _load_again(find: Callable[[], Found], strict: bool, warm_up: bool, fault: str | None) -> Loaded:
    loaded = Loaded(find(), find, strict, warm_up and fault is None)
    if loaded.backend == "triton":
        loaded._fall_back(fault)
    return loaded
