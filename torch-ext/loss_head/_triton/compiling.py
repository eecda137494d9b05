"""Compiles the kernels of a call side by side.

A call launches a dozen kernels or more, and Triton compiles each when it is first launched, one after another. Inside
`compile_only` a launch runs nothing and hands its kernel to a thread, so one pass through a call starts them all.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton
from triton.runtime import driver

is_compile_only = contextvars.ContextVar("is_compile_only", default=False)

# A launch that takes longer than the first of these times has waited for the compiler. Once such waits add up to the
# second, the user is told why.
_COMPILING_SECONDS, _SILENT_SECONDS = 0.1, 3.0
_waits: list[float] = []


class _Compilers(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        def build() -> Any:
            kernel = compile_kernel()
            # Older Tritons also build a C module to launch each kernel. This leaves it in their cache.
            driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(build)


@contextlib.contextmanager
def compile_only() -> Iterator[None]:
    """Calls in this block and thread launch no kernel, so their results mean nothing. It ends when all are compiled."""
    in_threads = getattr(triton, "AsyncCompileMode", contextlib.nullcontext)  # Triton 3.4 compiles one by one.
    token = is_compile_only.set(True)
    try:
        with _Compilers(thread_name_prefix="loss-head") as compilers, in_threads(compilers):
            yield
    finally:
        is_compile_only.reset(token)


def launched_once(function: Callable[..., None]) -> Callable[..., None]:
    """Runs `function` once for each set of arguments. A call that only compiles does not count as that run."""
    cached = functools.cache(lambda compiles_only, *args: function(*args))
    return functools.wraps(function)(lambda *args: cached(is_compile_only.get(), *args))


def note_launch_time(seconds: float) -> None:
    """Says once that Triton is compiling, if launches have waited for that for some seconds."""
    if seconds > _COMPILING_SECONDS and sum(_waits) < _SILENT_SECONDS:
        _waits.append(seconds)
        if sum(_waits) >= _SILENT_SECONDS:
            print("loss-head is compiling its kernels. Triton's cache keeps them for the next run.", file=sys.stderr)
