"""Makes the adapters see a GPU from before Ampere. The kernels run as before."""

from unittest import mock

WHY_SLOWER = "own fused kernels are faster than loss-head's torch backend"


def on_an_old_gpu():
    return mock.patch("loss_head_adapters._common.old_gpus._are_old", return_value=True)
