"""Compiles the kernels that the public functions would launch, for a GPU that need not be there.

    python tests/support/ahead_of_time.py sm90

prints a JSON report. It needs a process of its own, since Triton cannot interpret and compile in the same one.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "torch-ext"))

import fake_gpu  # It must come before Triton.

# isort: split
import torch
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore

import loss_head
import machine_code

ALL_OUTPUTS = ("entropy", "logsumexp", "is_top1", "mean_logits", "log_sum_sq_probs")
GEMMS = ("project_kernel", "product_kernel", "sampled_product_kernel")
# These differ from the other targets only in the projection's tile or its machine code.
PROJECTION_ONLY = ("sm89", "sm120")


def is_left_to_other_targets(target, kernel, compiled):
    """A kernel without a GEMM has the same variants on all of NVIDIA's GPUs, and sm80 and sm90 compile each of them."""
    if target in PROJECTION_ONLY:
        return kernel != "project_kernel"
    return target == "sm100" and kernel not in GEMMS and any(binary.name == kernel for binary in compiled.values())


def compile_instead_of_launching(name):
    """Returns the dictionary that collects each distinct kernel."""
    fake_gpu.install(name)
    fake_gpu.answer_for_the_kernels()
    compiled, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        """It returns no kernel, so nothing is bound and every launch comes here."""
        if is_left_to_other_targets(name, kernel.__name__, compiled):
            return
        binary = run(kernel, *args, grid=grid, warmup=True, **options)
        if binary is not None:  # `first_steps` skips the compiler.
            compiled[binary.hash] = binary

    triton.JITFunction.run = compile_only
    return compiled


def linear(
    function, tokens, dtype, frozen=False, bias=False, transposed=False, entropy=False, selected=None, **options
):
    weight = torch.zeros(64, 1024, dtype=dtype).T if transposed else torch.zeros(1024, 64, dtype=dtype)
    hidden, labels = torch.zeros(tokens, 64, dtype=dtype, requires_grad=True), torch.zeros(tokens, dtype=torch.int64)
    labels[1::3] = -100
    bias = torch.zeros(1024) if bias else None
    options |= {name: torch.zeros(tokens, 1 + tokens % 16, dtype=torch.int64) for name in selected or ()}
    result = function(hidden, weight.requires_grad_(not frozen), labels, bias=bias, backend="triton", **options)
    loss = result.loss if function is loss_head.linear_cross_entropy else result.logprobs
    (loss + result.entropy if entropy else loss).sum().backward()


def from_logits(tokens, dtype, vocab=1024, **options):
    logits = torch.zeros(2, tokens + 1, vocab, dtype=dtype, requires_grad=True)[:, :-1]
    scores = loss_head.token_logprobs(logits, torch.zeros(2, tokens, dtype=torch.int64), backend="triton", **options)
    (scores.logprobs + scores.entropy).sum().backward()


def distil(tokens, dtype, beta, teacher_dtype=None, **options):
    hidden, weight = torch.zeros(tokens, 64, dtype=dtype, requires_grad=True), torch.zeros(1024, 64, dtype=dtype)
    operands, mask = (hidden, weight.requires_grad_(), hidden, weight), torch.arange(tokens) % 3 != 1
    if teacher_dtype is not None:
        operands, options["teacher_logits"] = operands[:2], torch.zeros(tokens, 1024, dtype=teacher_dtype)
    loss_head.linear_jsd(*operands, mask=mask, beta=beta, backend="triton", **options).loss.sum().backward()


def common_calls(tokens):
    linear(loss_head.linear_cross_entropy, tokens, torch.bfloat16, memory_budget=400_000)
    linear(loss_head.linear_logprobs, tokens, torch.bfloat16, frozen=True, memory_budget=100_000)
    linear(loss_head.linear_logprobs, tokens, torch.bfloat16, memory_budget=100_000)
    linear(loss_head.linear_logprobs, tokens, torch.bfloat16, selected=["ids"], memory_budget=400_000)
    linear(loss_head.linear_cross_entropy, tokens, torch.float16, label_smoothing=0.1, memory_budget=400_000)
    linear(loss_head.linear_logprobs, tokens, torch.bfloat16, memory_budget=400_000, grad_samples=tokens)
    from_logits(tokens, torch.bfloat16)
    distil(tokens, torch.bfloat16, 0.5, memory_budget=1_000_000)


def sliced_calls(tokens):
    options = {"vocab_group": torch.distributed.group.WORLD}
    linear(loss_head.linear_cross_entropy, tokens, torch.bfloat16, memory_budget=400_000, **options)
    linear(loss_head.linear_logprobs, tokens, torch.bfloat16, frozen=True, memory_budget=100_000, **options)
    from_logits(tokens, torch.bfloat16, **options)
    for beta in (0, 0.5):
        distil(tokens, torch.bfloat16, beta, memory_budget=1_000_000, **options)


def demanding_calls():
    everything = {"outputs": ALL_OUTPUTS, "softcap": 30.0}
    for dtype in (torch.float16, torch.float32):
        linear(loss_head.linear_logprobs, 8, dtype, bias=True, entropy=True, skip_ignored=False, **everything)
    linear(loss_head.linear_logprobs, 8, torch.bfloat16, transposed=True, entropy=True)
    linear(loss_head.linear_logprobs, 8, torch.float16, selected=["ids"], top_k=1)
    linear(loss_head.linear_logprobs, 8, torch.float32, bias=True, skip_ignored=False, grad_samples=9, **everything)
    from_logits(8, torch.float16, vocab=1001, support=torch.zeros(2, 8, 3, dtype=torch.int32), **everything)
    distil(8, torch.float16, 1, softcap=30.0)
    distil(8, torch.float32, 0)
    distil(8, torch.bfloat16, 0)
    distil(8, torch.float16, 1, softcap=30.0, vocab_group=torch.distributed.group.WORLD)


def fullest_projection():
    """This one has a low-rank term and a temperature for each token, and stores its logits beside E."""
    factors = torch.zeros(8, 16, dtype=torch.bfloat16), torch.zeros(1024, 16, dtype=torch.bfloat16)
    linear(loss_head.linear_logprobs, 8, torch.bfloat16, top_k=2, low_rank=factors, temperature=torch.ones(8))


def tempered_calls():
    """These kernels read a temperature for each token, and nothing in them differs between targets."""
    options = {"temperature": torch.ones(8), "vocab_group": torch.distributed.group.WORLD}
    linear(loss_head.linear_cross_entropy, 8, torch.float16, **options)
    from_logits(8, torch.bfloat16, top_k=2, **options)
    distil(8, torch.bfloat16, 0.5, **options)


def one_pass_calls():
    """These add the argmax beside a support, distillation's further terms, a tail and sampled rows."""
    linear(loss_head.linear_logprobs, 8, torch.bfloat16, selected=["support"], top_k=1)
    mixture = {"labels": torch.zeros(8, dtype=torch.int64), "ce_weight": 0.5, "outputs": ["agreement"]}
    distil(8, torch.bfloat16, 0, teacher_dtype=torch.bfloat16, temperature=2.0, **mixture)
    distil(8, torch.float16, 0.5, tv_weight=1.0, softcap=30.0, vocab_group=torch.distributed.group.WORLD, **mixture)
    linear(loss_head.linear_logprobs, 8, torch.bfloat16, selected=["ids"], outputs=["tail_logprob"], grad_tolerance=0.1)


def riskiest_calls():
    """These projections need the most registers and the most shared memory."""
    linear(loss_head.linear_cross_entropy, 8, torch.bfloat16, label_smoothing=0.1)
    linear(loss_head.linear_logprobs, 8, torch.bfloat16, bias=True, selected=["ids"], outputs=ALL_OUTPUTS, softcap=30.0)
    distil(8, torch.bfloat16, 0.5)
    fullest_projection()


def describe(binary):
    report = {"name": binary.name, "shared": binary.metadata.shared}
    if binary.name not in GEMMS:
        return report
    ptx = binary.asm.get("ptx", "")
    report["registers"], report["spilled"] = machine_code.usage(binary)
    report["descriptors"] = "cp.async.bulk.tensor" in ptx
    report["tensor_columns"] = getattr(binary.metadata, "tmem_size", None) or 0
    is_tuned = report["descriptors"] and "wgmma" in ptx
    # Disassembly is slow, and a kernel without a stack has no spills to find.
    lines = machine_code.disassemble(binary) if is_tuned or report["spilled"] else []
    if any(map(machine_code.MMA.search, lines)):
        loop = machine_code.main_loop(lines)
        assert loop, f"{binary.name} has MMAs, but no loop around them was found"
        report["spills_in_loop"] = sum(bool(machine_code.SPILL.search(line)) for line in loop)
    if is_tuned:
        report["overlaps_mmas"] = any("WARPGROUP.DEPBAR.LE gsb0, 0x1" in line for line in lines)
    return report


def main(name):
    # Line numbers take a sixth of the compiler's time. Hopper keeps them, since its exact machine code is checked.
    triton.knobs.compilation.disable_line_info = name != "sm90"
    compiled, hooked = compile_instead_of_launching(name), []
    if name in PROJECTION_ONLY:
        riskiest_calls()
        print(json.dumps({"kernels": [describe(binary) for binary in compiled.values()]}))
        return
    # As in a process that has started vLLM.
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: hooked.append(fn.name)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    for tokens in (8, 500):
        common_calls(tokens)
        sliced_calls(tokens)
    common = list(compiled)
    for tokens in (1, 2, 16, 17, *range(100, 141, 5), 192, 256, 257, 1000):
        common_calls(tokens)
        sliced_calls(tokens)
    recompiled = [binary.name for key, binary in compiled.items() if key not in common]
    demanding_calls()
    fullest_projection()
    if name == "sm90":
        tempered_calls()
    if name in ("sm90", "gfx942"):
        one_pass_calls()
    kernels = [describe(binary) | {"common": key in common} for key, binary in compiled.items()]
    modules = [module for name, module in sys.modules.items() if name.startswith("loss_head._triton.")]
    defined = [name for module in modules for name in vars(module) if name.endswith("_kernel")]
    print(json.dumps({"kernels": kernels, "recompiled": recompiled, "defined": defined, "hooked": hooked}))


if __name__ == "__main__":
    main(sys.argv[1])
