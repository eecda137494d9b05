"""When `loss-head run` patches a model that no trainer has: as it is built, with kernels that load later."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._head_patch import HeadForward
from .._loading.loaded import Loaded
from .._patching.compiling import needs_whole_graph
from .._patching.replacing import replace
from .._patching.wrapping import patches_of, wrap_forward
from .._transformers import ModelPatch, idle, trainer
from .._transformers.patch import model_forward
from .patcher import Patcher

# The adapters of these libraries serve their models, and check their steps.
_WITH_OWN_MODELS = "verl", "torchtitan.trainer", "megatron.core.models.common.language_module.language_module"
_CLASSIFIERS = "score", "classifier", "classification_head", "qa_outputs", "value_head"


class _LazyPatch(ModelPatch):
    """Loads the kernels when it first needs them. A process may build a model and then fork, or only generate."""

    loads_at_once = False

    def __init__(self, patcher: Patcher) -> None:
        options = dict(patcher.options)
        super().__init__(options.pop("repo_id", None), options)
        self._shared = patcher.shared_load

    def _load(self) -> Loaded:
        with self._shared.in_effect():
            return super()._load()


class Models:
    """Patches the models that one process builds, and keeps what would explain why none was served."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher, self._name = patcher, patcher.head or "lm_head"
        self._has_trained = self._has_classifier = self._has_head = False
        self._fault: str | None = None
        self._vocab = 0
        self._linears: dict[int, str] = {}  # For each width of output, this names the last layer that has it.

    @functools.cached_property
    def _model_patch(self) -> ModelPatch:
        return self._patcher.count(_LazyPatch(self._patcher), "patch_transformers", is_lazy=True)

    @functools.cached_property
    def _head_patch(self) -> ModelPatch:
        return self._patcher.count(_LazyPatch(self._patcher), "patch_head", is_lazy=True)

    def watch(self) -> None:
        nn.modules.module.register_module_module_registration_hook(self._registered)
        register_optimizer_step_pre_hook(self._before_step)
        self._patcher.why_idle = self._why_idle

    def _before_step(self, *_: Any) -> None:
        if not self._has_trained:
            self._has_trained = True
            self._patcher.report_at_exit()

    def _registered(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        self._has_classifier |= name in _CLASSIFIERS and module is not None
        if isinstance(module, nn.Embedding):
            self._vocab = max(self._vocab, module.num_embeddings)
        elif isinstance(module, nn.Linear) and not name.isdecimal():
            self._linears[module.out_features] = name
            if module.out_features == self._vocab:
                self._patcher.report_at_exit()
        is_transformers = hasattr(type(parent), "get_output_embeddings") and hasattr(type(parent), "post_init")
        if name == self._name and module is not None and (self._patcher.head or not is_transformers):
            self._serve_head(module)

    def _serve_head(self, head: nn.Module) -> None:
        from .._logits import head_fault, replace_helpers

        if _has_own_models():
            return
        if (fault := head_fault(head)) is not None:
            # A library may wrap its head, as litgpt does for LoRA. The projection is then the last layer that widens.
            inner = [each for each in head.modules() if head_fault(each) is None and isinstance(each, nn.Linear)]
            if not inner or inner[-1].out_features <= inner[-1].in_features:
                self._fault = f"the kernels cannot take the place of {self._name}: {fault}"
                return
            head = inner[-1]
        self._wrap(head, self._head_patch, HeadForward(self._head_patch, may_be_dense=True, may_raise=False))
        replace_helpers(self._head_patch)

    def serve_model(self, model: Any) -> None:
        """Takes a transformers model that has just been built."""
        if self._patcher.head or _has_own_models() or not _has_output_embeddings(model):
            return
        self._wrap(model, self._model_patch, model_forward(model, self._model_patch, may_be_dense=True))
        self.meet_trainers()

    def meet_trainers(self) -> None:
        """Lets the models' patch know of what the program has imported from transformers so far."""
        if "_model_patch" in vars(self):
            trainer.wrap_steps(self._model_patch)
            if "transformers.trainer" in sys.modules:  # Another patch is not idle in a step that this one serves.
                idle.watch(self._model_patch, lambda *_: None)

    def _wrap(self, module: nn.Module, patch: ModelPatch, serve: Callable[..., Any]) -> None:
        from .._transformers.forward import is_deferring

        @torch.compiler.disable
        def gives_way(module: nn.Module) -> bool:
            """A trainer's patch comes first, and so does the program's own, which may have other options."""
            return is_deferring(module) or any(other is not patch for other in patches_of(module))

        def call(module: nn.Module, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if not needs_whole_graph() and gives_way(module):
                return own(*args, **kwargs)
            return serve(module, own, args, kwargs)

        if patch not in patches_of(module):
            self._has_head = True
            wrap_forward(module, patch, call)

    def _why_idle(self) -> str | None:
        """Returns why nothing was served, or None if the process has had nothing to serve."""
        if _has_own_models():
            return None
        # A classifier or a reward model needs no kernels, even if it is built on a model with a head.
        expects_kernels = self._has_trained and not self._has_classifier
        if self._has_head:
            unread = "the program trains without reading its head's output. Call the head, and not only its weight"
            return unread if expects_kernels else None
        likely = self._linears.get(self._vocab)
        if not expects_kernels and likely in (None, *_CLASSIFIERS):
            return None
        advice = "Name the head's attribute with --head" + (f", as in --head {likely}" if likely else "")
        return self._fault or f"no model has a head named {self._name}. {advice}"


def _has_own_models() -> bool:
    return any(name in sys.modules for name in _WITH_OWN_MODELS)


def _has_output_embeddings(model: Any) -> bool:
    try:
        return model.get_output_embeddings() is not None
    except AttributeError:  # A subclass has yet to add its head, and then calls `post_init` again.
        return False


@functools.cache
def models_of(patcher: Patcher) -> Models:
    return Models(patcher)


def hook_torch(module: Any, patcher: Patcher) -> None:
    models_of(patcher).watch()


def hook_transformers(module: Any, patcher: Patcher) -> None:
    def post_init(theirs: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        theirs(model, *args, **kwargs)
        models_of(patcher).serve_model(model)

    replace(module.PreTrainedModel, "post_init", post_init, lambda: True)
