"""Inside a program under `loss-head compare`: stops it before it saves a model or destroys a file of the user's."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import ModuleType
from typing import Any

from .._patching.replacing import replace
from .._patching.seams import Seam

# For each module, the functions through which programs save a model. Some of them write without Python's `open`.
SAVERS = {
    "torch": ("save",),
    "torch.distributed.checkpoint": ("save", "async_save"),
    "safetensors.torch": ("save_file",),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "transformers.trainer": ("Trainer.save_model", "Trainer._save_checkpoint"),
    "peft.peft_model": ("PeftModel.save_pretrained",),
}
_CHECKPOINTS = {".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".bin"}
# For each of Python's audit events that can destroy a file, this says what it does to each of its first arguments.
_ACTIONS = {
    "open": ("save",),
    "os.truncate": ("save",),
    "os.rename": ("move", "save"),
    "os.remove": ("delete",),
    "shutil.rmtree": ("delete",),
}


class SaveGuard:
    """Files from before the time `started` are the user's. `stop` gets the action, such as "delete old.pt"."""

    def __init__(self, started: float, is_training: Callable[[], bool], stop: Callable[[str], None]) -> None:
        self._started, self._is_training, self._stop = started, is_training, stop

    def watch(self, module: ModuleType) -> None:
        """Takes a module that the program has just imported."""
        for path in SAVERS.get(module.__name__, ()):
            replace(*Seam(module.__name__, path, None).owner_and_name(), self._save, lambda: True)
        if module.__name__ == "torch":
            sys.addaudithook(self._audit)

    def _save(self, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before it trains, a program may save what it has prepared. Pickling saves to memory at any time."""
        given = (*args[1:], *kwargs.values())
        target = next((each for each in given if isinstance(each, (str, os.PathLike)) or hasattr(each, "write")), None)
        path = os.fsdecode(target) if isinstance(target, (str, os.PathLike)) else None
        if not hasattr(target, "getvalue") and (self._is_training() or (path and any(self._users_files(path)))):
            self._stop(f"save {path or 'its model'}")
        return theirs(*args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Before it trains, a program may replace its old logs and settings, but no checkpoint and no whole folder."""
        if event not in _ACTIONS or (event == "open" and not args[2] & os.O_TRUNC):
            return
        if event == "os.remove" and args[1] != -1:  # `rmtree` names its files within their folder, and has been seen.
            return
        for action, target in zip(_ACTIONS[event], args):
            # For a new file, `tempfile` gives `open` the name of its folder.
            if isinstance(target, int) or (event == "open" and os.path.isdir(target)):
                continue
            path, is_training = os.fsdecode(target), self._is_training()
            saves_model = is_training and action == "save" and _is_checkpoint(path)
            keeps_all = is_training or event == "shutil.rmtree"
            if saves_model or any(keeps_all or _is_checkpoint(file) for file in self._users_files(path)):
                self._stop(f"{action} {path}")

    def _users_files(self, path: str) -> Iterator[str]:
        """Yields those at or under `path`. An empty lock file and Python's bytecode hold nothing to lose."""
        inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        for file in inside if os.path.isdir(path) else [path]:
            is_kept = os.path.isfile(file) and os.path.getsize(file) and not file.endswith(".pyc")
            if is_kept and os.path.getmtime(file) < self._started:
                yield file


def _is_checkpoint(path: str) -> bool:
    return not _CHECKPOINTS.isdisjoint(PurePath(path).suffixes)
