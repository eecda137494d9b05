"""Lets Triton specialise, compile and "launch" kernels for a GPU that is not there, on CPU tensors.

It needs a process of its own, since Triton cannot interpret and compile in the same one.
"""

import os
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), "ampere"),
    "sm89": (GPUTarget("cuda", 89, 32), "ampere"),
    "sm90": (GPUTarget("cuda", 90, 32), "hopper"),
    "sm100": (GPUTarget("cuda", 100, 32), "blackwell"),
    "sm120": (GPUTarget("cuda", 120, 32), "small blackwell"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "amd"),
}


def install(name):
    """Replaces Triton's driver, and returns the list that collects the arguments of each launch."""
    target, family = TARGETS[name]
    # The kernels choose their intrinsics by the build of torch, when they are imported.
    torch.version.cuda, torch.version.hip = (None, "6.4") if family == "amd" else ("12.8", None)
    from loss_head._engine import backend
    from loss_head._triton import tiles

    launches = []
    utils = SimpleNamespace(
        load_binary=lambda *_: (object(), object(), 0, 0, 1024),
        get_device_properties=lambda device: {"max_shared_mem": 2**20},
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: driver.stream,
        get_current_target=lambda: target,
        launcher_cls=lambda source, metadata: lambda *arguments: launches.append(arguments),
        utils=utils,
        stream=0,
    )
    triton.runtime.driver.set_active(driver)
    tiles.processor = lambda device: tiles.Processor(family, 132)
    backend._triton_obstacle = lambda device: None
    return launches


def answer_for_the_kernels():
    """The host reads what two of the kernels would have written."""
    from loss_head import _torch, _triton
    from loss_head._triton import live, tokens

    _triton.list_tokens = lambda *args, **kwargs: [b.list_tokens(*args, **kwargs) for b in (tokens, _torch)][1]
    _triton.list_live = lambda scale, height: (torch.arange(len(scale)).int(), live.list_live(scale, height)[1])


def give_mm_an_out_dtype():
    """As on a GPU, where the token count chooses between our GEMMs and torch's."""
    mm, addmm = torch.mm, torch.addmm
    torch.mm = lambda a, b, out=None, out_dtype=None: mm(a.float(), b.float()) if out is None else out.zero_()
    torch.addmm = lambda total, a, b, out_dtype=None, **options: addmm(total, a.float(), b.float(), **options)
