"""Makes `memory_budget="auto"` act on small calls, and without a GPU."""

import contextlib
from unittest import mock

from loss_head._engine import auto_budget, jsd_plan, plan


@contextlib.contextmanager
def pretending(free, fits=True):
    """The device has `free` bytes, and any budget counts as more than the default."""

    def budget_range(options, total):
        return 0, 2 * plan.budget_holding(options, total)

    with (
        mock.patch.multiple(auto_budget, _may_vary=lambda _: True, _allocatable=lambda _: free),
        mock.patch.object(plan, "budget_range", budget_range),
        mock.patch.object(jsd_plan, "budget_range", budget_range),
        contextlib.nullcontext() if fits else mock.patch.object(auto_budget, "_can_allocate", return_value=False),
    ):
        yield
