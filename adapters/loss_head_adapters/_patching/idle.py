"""The idle check, which reports a step that took no gradient from the kernels.

A count of served calls would not do, because a trainer may use the kernels for its metrics and logits for its loss.
Each adapter says where a step begins and ends, and why its patch may have been passed by.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .patch import Patch, Progress


def begin_step(patches: Iterable[Patch]) -> None:
    for patch in patches:
        patch.step = Progress()


def check_step(patches: list[Patch], what: str, cause_of: Callable[[Patch], str | None], trains: bool = True) -> None:
    """Warns once, however many patches are idle, and raises if one of them is strict.

    It is silent if any patch has served the step, or has warned that it declines the head.

    Args:
        what: Completes the sentence "loss-head did not serve ...".
        cause_of: Says why a patch was idle and what to do. It returns None if the step is not that patch's concern.
        trains: With False, a served call is enough.
    """
    if any(step.has_warned or (step.has_gradient if trains else step.is_served) for step in (p.step for p in patches)):
        return
    causes = {patch: cause for patch in patches if (cause := cause_of(patch)) is not None}
    if not causes:
        return
    # With several patches the causes may differ, and any one of them could be the one that the user meant to serve.
    message = f"loss-head did not serve {what}: {'. '.join(dict.fromkeys(causes.values()))}"
    max(causes, key=lambda patch: (patch.is_strict, message not in patch.warned)).report(message)
    for patch in causes:
        patch.warned.add(message)
