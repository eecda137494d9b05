"""Makes the adapters see what they do on a GPU whose Triton kernels cannot serve. The kernels run as before."""

import contextlib
from unittest import mock

from loss_head_adapters import Loaded

WHY_SLOWER = "own fused kernels are faster than loss-head's torch backend"


@contextlib.contextmanager
def triton_has_failed(has_failed=True):
    """A patch must be made inside the block."""
    with (
        mock.patch("loss_head_adapters._common.slow_backend.expects_triton", return_value=True),
        mock.patch.object(Loaded, "backend", "torch" if has_failed else "triton"),
    ):
        yield
