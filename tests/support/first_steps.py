"""Takes some models' steps, with or without a warm-up, and prints the kernels that each stage asked Triton to compile.

Without a GPU the kernels are specialised for Hopper, but neither compiled nor run, so their results are not compared.
"""

import json
import os
import sys

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton

import ahead_of_time
import fake_gpu
import loss_head_adapters
from loss_head_adapters._loading import loaded as _loaded
from loss_head_adapters._warmup import warm_up as _warm_up

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
OUTPUTS = ("entropy", "is_top1", "mean_logits")
# Each is warm_up's arguments, then the keywords of the steps: those of all, of the logprobs and of the other two.
MODELS = {
    "plain": ((64, 4096, torch.bfloat16), {}, {}, {}, {}, {}),
    "odd": (
        (72, 1001, torch.float16),
        {"bias": True, "padded_vocab_size": 1024, "teacher_hidden_size": 48, "teacher_dtype": torch.bfloat16},
        {"softcap": 30.0, "temperature": 0.7},
        {"outputs": OUTPUTS},
        {"z_loss": 1e-4},
        {"beta": 1.0},
    ),
    "lora": ((64, 2050, torch.bfloat16), {"frozen": True, "ids": 4, "differentiate": ["entropy"]}, {}, {}, {}, {}),
    "cramped": ((64, 4099, torch.bfloat16), {"memory_budget": 300_000}, {}, {}, {"grad_samples": 9}, {"beta": 0.0}),
    "sampled": ((32, 200, torch.float32), {"support": 40, "teacher_bias": True}, {}, {}, {"label_smoothing": 0.1}, {}),
    "mixed": (
        (64, 1024, torch.bfloat16),
        {"ids": 4},
        {},
        {"outputs": ("entropy", "tail_logprob")},
        {"grad_tolerance": 0.003},
        {"beta": 0.0, "ce_weight": 0.5, "tv_weight": 0.5},
    ),
    "adapted": (
        (64, 2048, torch.bfloat16),
        {"frozen": True, "support": 8, "use_support": True, "low_rank": 8, "low_rank_dtype": torch.float32},
        {"temperature": torch.ones(())},
        {"top_k": 5},
        {},
        {},
    ),
}


def take_steps(kernels, sizes, model, common, scores, cross_entropy, jsd, tokens, budget):
    width, vocab, dtype = sizes
    rows, trains = model.get("padded_vocab_size", vocab), torch.is_grad_enabled()

    def draw(*shape, dtype=dtype, learns=False):
        return torch.randn(shape, dtype=dtype, device=DEVICE).div_(4).requires_grad_(learns)

    def finish(result, field):
        if trains:
            also = [*model.get("differentiate", ()), *["id_logprobs"] * ("ids" in model and tokens % 2)]
            also += ["tail_logprob"] * ("tail_logprob" in scores.get("outputs", ()) and tokens % 2)
            also += ["top_logprobs"] * ("top_k" in scores and tokens % 2)
            sum(getattr(result, name).sum() for name in [field, *also * (field == "logprobs")]).backward()

    learns, teacher_width = not model.get("frozen"), model.get("teacher_hidden_size", width)
    head = draw(1, tokens + 1, width, learns=True)[:, 1:], draw(rows, width, learns=learns)
    teacher = [draw(*shape, teacher_width, dtype=model.get("teacher_dtype", dtype)) for shape in ((1, tokens), (rows,))]
    labels = torch.randint(vocab, (1, tokens), dtype=torch.int32 if tokens == 17 else torch.int64, device=DEVICE)
    labels[:, 3::5] = -100
    common = common | {"vocab_size": vocab}
    linear = common | {"bias": draw(rows, learns=learns) if model.get("bias") else None, "memory_budget": budget}
    selected = [name for name in ("ids", "support") if name in model]
    scores = scores | {name: torch.randint(vocab, (1, tokens, model[name]), device=DEVICE) for name in selected}
    if "low_rank" in model:
        shapes = (1, tokens, model["low_rank"]), (rows, model["low_rank"])
        linear["low_rank"] = [draw(*shape, dtype=model["low_rank_dtype"], learns=True) for shape in shapes]
        scores["use_support"] = labels % 2
    jsd = jsd | {"mask": None if tokens == 17 else labels >= 0}
    jsd["labels"] = labels if "ce_weight" in jsd else None
    jsd["teacher_bias"] = draw(rows) if model.get("teacher_bias") else None

    for logits in (draw(1, tokens, rows, learns=True), draw(1, tokens + 3, rows, learns=True)[:, 1:-2]):
        finish(kernels.token_logprobs(logits, labels, **common, **scores), "logprobs")
    for hint in {(), tuple(model.get("differentiate", ()))}:
        finish(kernels.linear_logprobs(*head, labels, **linear, **scores, differentiate=hint), "logprobs")
    if "top_k" in scores and not trains:
        kernels.linear_logprobs(*head, **linear, top_k=scores["top_k"])
    for reduction in ("mean", "none"):
        finish(kernels.linear_cross_entropy(*head, labels, reduction=reduction, **linear, **cross_entropy), "loss")
        finish(kernels.linear_jsd(*head, *teacher, reduction=reduction, **linear, **jsd), "loss")


def tall_step(kernels):
    """In several spans of rows, and then into a buffer."""
    hidden, weight = (
        torch.ones(rows, 64, dtype=torch.bfloat16, device=DEVICE).requires_grad_() for rows in (900, 4096)
    )
    labels = torch.zeros(900, dtype=torch.int64, device=DEVICE)
    for options in ({"memory_budget": 200_000}, {"weight_grad": torch.zeros(4096, 64, device=DEVICE)}):
        kernels.linear_logprobs(hidden, weight, labels, **options).logprobs.sum().backward()


def tall_and_empty_losses(kernels):
    """The first is in several spans of rows, which a warm-up of cross entropy alone does not rehearse."""
    for tokens in (300, 0):
        hidden, weight = (torch.ones(rows, 48, device=DEVICE).requires_grad_() for rows in (tokens, 2048))
        labels = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
        kernels.linear_cross_entropy(hidden, weight, labels, memory_budget=0).loss.backward()


def first_calls(asked):
    """With no warm-up, steps with a head of Qwen3's rows must find their kernels compiled side by side."""
    kernels, report = loss_head_adapters.load(strict=True).kernels, {}
    calls = {
        "a mean": (kernels.linear_cross_entropy, 96, True, {"num_items_in_batch": torch.tensor(5)}),
        "a policy": (kernels.linear_logprobs, 112, True, {"outputs": OUTPUTS, "softcap": 30.0, "skip_ignored": False}),
        "a frozen policy": (kernels.linear_logprobs, 80, False, {"temperature": 0.7}),
    }
    for name, (function, width, learns, options) in calls.items():
        before = len(asked)
        for tokens, budget in [(17, None), (700, 2**26), (300, 2**24)]:
            hidden, weight = (torch.ones(rows, width, dtype=torch.bfloat16, device=DEVICE) for rows in (tokens, 151936))
            labels = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
            operands = hidden.requires_grad_(), weight.requires_grad_(learns), labels
            result = function(*operands, memory_budget=budget, **options)
            (result.loss if name == "a mean" else result.logprobs.sum()).backward()
        new = list(asked.items())[before:]
        report[name] = {"warm-up": len(new), "steps": [kernel for kernel, is_early in new if not is_early]}
    return report


def watch_the_compiler():
    """Returns a dictionary of the kernels that Triton is asked to compile, and whether that was side by side."""
    asked, do_compile = {}, triton.JITFunction._do_compile

    def record(kernel, key, *rest):
        from loss_head._triton.compiling import is_compile_only

        asked.setdefault((kernel.__name__, key), is_compile_only.get())
        return do_compile(kernel, key, *rest) if ON_GPU else None

    triton.JITFunction._do_compile = record
    if not ON_GPU:
        ahead_of_time.compile_instead_of_launching("sm90")
        fake_gpu.give_mm_an_out_dtype()
        _loaded.expects_triton, _warm_up._difference = lambda: True, lambda *_: None
    return asked


def main():
    asked = watch_the_compiler()
    report = first_calls(asked) if sys.argv[1] == "first calls" else warmed_up(asked)
    print(json.dumps(report))


def warmed_up(asked):
    loaded, report = loss_head_adapters.load(strict=True), {}
    loaded.warm_up(64, 4096, torch.bfloat16, functions=["linear_logprobs"])
    warm = len(asked)
    tall_step(loaded.kernels)
    report["one function"] = {"warm-up": warm, "steps": list(asked)[warm:]}
    before = len(asked)
    loaded.warm_up(48, 2048, torch.float32, functions=["linear_cross_entropy"])
    warm = len(asked)
    tall_and_empty_losses(loaded.kernels)
    report["one loss"] = {"warm-up": warm - before, "steps": list(asked)[warm:]}
    for name, (sizes, model, *keywords) in MODELS.items():
        before = len(asked)
        loaded.warm_up(*sizes, **model, **{key: value for group in keywords for key, value in group.items()})
        warm = len(asked)
        for tokens, budget in [(1, None), (17, None), (256, None), (1501, 3000 * sizes[1])]:
            for mode in (torch.enable_grad, torch.no_grad):
                with mode():
                    take_steps(loaded.kernels, sizes, model, *keywords, tokens, model.get("memory_budget", budget))
        report[name] = {"warm-up": warm - before, "steps": list(asked)[warm:]}
    assert all(asked.values()), "the warm-up has compiled a kernel by itself"
    return report


if __name__ == "__main__":
    main()
