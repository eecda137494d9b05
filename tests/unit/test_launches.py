"""The host bounds a short call, so its launches are counted, and all but a kernel's first skip Triton's lookup."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import loss_head
from harness import DEVICE, head, logits, randn
from processes import SUPPORT, environment

triton = pytest.importorskip("triton")
ON_GPU = DEVICE.type != "cpu"
# These only allocate, or wrap a host tensor that exists. Views launch nothing either.
NO_LAUNCH = {"empty", "new_empty", "empty_like", "lift_fresh"}


class AtenLaunches(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not op.is_view and name not in NO_LAUNCH:
            self.launches.append("copy" if name == "copy_" and args[0].is_cpu and args[1].is_cuda else name)
        return op(*args, **(kwargs or {}))


@pytest.fixture
def launches_of(monkeypatch):
    """Lists the launches of a forward and its backward: ours by kernel, and ATen's by op, in the caller's code too.

    A dispatch mode would turn the call into a registered op, whose inside it cannot see. So the call is told that it is
    plain. No kernel runs here without a GPU, and the products are cuBLAS's, as at a real head's size.
    """
    from loss_head._autograd import op
    from loss_head._triton import launcher, products

    launches = []

    def launch(kernel, programs, *args, **options):
        launches.append(kernel.fn.__name__.removesuffix("_kernel"))
        if ON_GPU:
            launcher.launch(kernel, programs, *args, **options)
        elif launches[-1] == "list_tokens":
            with torch.utils._python_dispatch._disable_current_modes():
                launcher.launch(kernel, programs, *args, **options)

    for name, module in list(sys.modules.items()):
        if name.startswith("loss_head._triton.") and module is not launcher and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", launch)
    monkeypatch.setattr(op, "is_plain", lambda tensors: True)
    if not ON_GPU:
        monkeypatch.setattr(products.matmul, "has_out_dtype", lambda *_: True)
        monkeypatch.setattr(products, "_is_faster", lambda *_: False)
        monkeypatch.setattr(torch, "mm", lambda *_, **__: launches.append("mm"))
        monkeypatch.setattr(torch, "addmm", lambda *_, **__: launches.append("addmm"))
        monkeypatch.setattr("loss_head._engine.tokens.reject_invalid", lambda *_: None)  # Only the CPU does this.

    def run(function, inputs, field, **options):
        upstream = randn() if field == "loss" else randn(*inputs["labels"].shape)
        leaves = [value for value in inputs.values() if value.requires_grad]
        for _ in range(2):  # The first call may compile kernels that longer ones need.
            launches.clear()
            with AtenLaunches(launches):
                torch.autograd.grad(getattr(function(**inputs, backend="triton", **options), field), leaves, upstream)
        assert launches.count("copy") == (ON_GPU and "weight" in inputs and options.get("skip_ignored", True))
        return [name for name in launches if name != "copy"]

    return run


SHORT = {"tokens": (2, 125), "width": 576, "vocab": 16000}
FORWARD = ["list_tokens", "exp_offset", "project", "merge", "project"]


@pytest.mark.parametrize("ignored", [0.0, 0.3])
@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"skip_ignored": False}, {"softcap": 30.0}], ids=str)
def test_a_short_cross_entropy_makes_ten_launches(launches_of, ignored, options):
    launches = launches_of(loss_head.linear_cross_entropy, head(**SHORT, ignored=ignored), "loss", **options)
    assert launches == [*FORWARD, "outputs", "row_scale", "mm", "scale_rows", "mm"]


def test_so_do_short_logprobs(launches_of):
    launches = launches_of(loss_head.linear_logprobs, head(**SHORT), "logprobs")
    assert launches == [*FORWARD, "outputs", "row_scale", "mm", "scale_rows", "mm"]


def test_a_frozen_head_makes_four_for_each_block_and_five_more(launches_of):
    launches = launches_of(loss_head.linear_logprobs, head(**SHORT, train=("hidden",)), "logprobs", memory_budget=2**22)
    later_block = ["project", "merge", "project", "addmm"]
    assert launches == [*FORWARD, "mm", *later_block * 2, "outputs", "row_scale", "scale_rows"]


def test_from_logits(launches_of):
    launches = launches_of(loss_head.token_logprobs, logits((2, 3)), "logprobs")
    assert launches == ["new_zeros", "arange", "score_logits", "outputs", "arange", "logits_gradient"]


@pytest.mark.parametrize("name", ["mixture", "tail", "sampled rows"])
def test_no_tensor_is_made_from_a_list_on_the_host(monkeypatch, name):
    """On a GPU the host would wait for the copy, and a CUDA graph could not hold it."""
    seen = []

    class Lists(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op is torch.ops.aten.lift_fresh.default and args[0].ndim > 0)
            return op(*args, **(kwargs or {}))

    teacher = {"teacher_logits": randn(2, 6, 400)[:, 1:], "ce_weight": 0.5, "tv_weight": 0.5, "outputs": ["agreement"]}
    function, options, field = {
        "mixture": (loss_head.linear_jsd, teacher, "loss"),
        "tail": (loss_head.linear_logprobs, {"top_k": 3, "outputs": ["tail_logprob"]}, "tail_logprob"),
        "sampled rows": (loss_head.linear_cross_entropy, {"grad_tolerance": 0.1}, "loss"),
    }[name]
    inputs = head((2, 5))
    monkeypatch.setattr("loss_head._autograd.op.is_plain", lambda tensors: True)
    with Lists():
        getattr(function(**inputs, **options, backend="torch"), field).sum().backward()
    assert len(seen) > 100
    assert not any(seen)


def test_a_bound_launch_is_tritons_own(tmp_path):
    command = [sys.executable, SUPPORT / "bound_launches.py"]
    process = subprocess.run(command, capture_output=True, text=True, env=environment(tmp_path))
    assert process.stdout.split() == ["bound"], process.stderr[-4000:]
