"""Downloads builds into the Hub's cache with the Hub's client, and stops waiting for it at a timeout."""

from __future__ import annotations

import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from .._common.errors import LoadError
from .builds import is_commit

Timeout = float | Literal["auto"]

# "auto" gives up on a Hub that sends nothing for the first of these times, and on any Hub after the second. A cold
# cache takes two or three requests for each file, so one time for the whole download cannot suit both a slow and a
# dead Hub.
_AUTO_SILENCE, _AUTO_TOTAL = 10.0, 120.0
_THREADS = 8


class Download:
    """The requests for one revision of a repository, which share one timeout."""

    def __init__(self, repo_id: str, timeout: Timeout) -> None:
        from huggingface_hub import HfApi, utils

        if utils.is_google_colab():
            utils.get_token()  # Colab may ask the user's consent first, and the timeout must not include that wait.
        self._api, self._repo_id = HfApi(), repo_id
        self._silence, self._total = (_AUTO_SILENCE, _AUTO_TOTAL) if timeout == "auto" else (timeout, timeout)
        self._end = monotonic() + self._total

    def commit_of(self, ref: str) -> str:
        if is_commit(ref):
            return ref
        (info,) = self._wait_for([lambda: self._api.repo_info(self._repo_id, repo_type="kernel", revision=ref)])
        return str(info.sha)

    def fetch(self, commit: str, variants: Sequence[str], cache_dir: Path) -> list[str]:
        """Downloads those of the variants that the commit has, and returns their names. It runs none of their code."""
        from huggingface_hub import RepoFile
        from huggingface_hub.utils import silent_tqdm

        where: dict[str, Any] = {"repo_id": self._repo_id, "repo_type": "kernel", "revision": commit}
        (tree,) = self._wait_for([lambda: list(self._api.list_repo_tree(recursive=True, **where))])
        folders = tuple(f"build/{variant}/" for variant in variants)
        paths = [entry.path for entry in tree if isinstance(entry, RepoFile) and entry.path.startswith(folders)]
        if not paths:
            raise LoadError(f"commit {commit} has no variant {' or '.join(variants)}")
        download = functools.partial(self._api.hf_hub_download, cache_dir=cache_dir, tqdm_class=silent_tqdm, **where)
        self._wait_for([functools.partial(download, filename=path) for path in paths])
        return sorted({path.split("/")[1] for path in paths})

    def _wait_for(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        """Makes the calls in daemon threads, and returns their results in the order of their arrival.

        The client cannot be interrupted. It lists files with no timeout, and retries a silent download for minutes.
        We can leave a daemon thread behind, whereas those of `snapshot_download` keep the process from exiting.
        """
        waiting = collections.deque(calls)
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work() -> None:
            with contextlib.suppress(IndexError):  # No call is waiting any more.
                while True:
                    call = waiting.popleft()
                    try:
                        answers.put(call())
                    except Exception as error:
                        answers.put(error)

        try:
            for _ in calls[:_THREADS]:
                threading.Thread(target=work, name="loss-head download", daemon=True).start()
            return [self._next(answers) for _ in calls]
        finally:
            waiting.clear()

    def _next(self, answers: queue.SimpleQueue[Any]) -> Any:
        left = max(self._end - monotonic(), 0.0)
        try:
            answer = answers.get(timeout=min(self._silence, left, threading.TIMEOUT_MAX / 2))
        except queue.Empty:
            if self._silence < left:
                raise LoadError(f"nothing arrived within the timeout of {self._silence:g} s") from None
            raise LoadError(f"no complete answer within the timeout of {self._total:g} s") from None
        if isinstance(answer, Exception):
            raise answer
        return answer
