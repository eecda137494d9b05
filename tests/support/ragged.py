"""Launches every kernel on sizes that fill no tile, for compute-sanitizer. The last launch reads out of bounds."""

import sys

import torch
import triton
import triton.language as tl

import loss_head
from harness import BF16, DEVICE, FP16, FP32, head, keywords, logits, low_rank, pair, randn, token_ids
from loss_head._triton import products


@triton.jit
def planted_kernel(values):
    tl.store(values, tl.load(values + 300))


def backward(*scores):
    """Most rows get a gradient of 0."""
    torch.autograd.backward(scores, [randn(*score.shape) * (randn(*score.shape) > 0.5) for score in scores])


def linear(dtype, width, **options):
    for tokens, vocab in ((1, 257), (389, 1001)):
        for train, budget in ((None, None), (None, 0), (None, 340_000), (("hidden",), 0)):
            inputs = head(tokens, width, vocab, dtype, spread=20.0, ignored=0.1 * (tokens > 1), train=train)
            backward(loss_head.linear_logprobs(**inputs, memory_budget=budget, **options).logprobs)
            loss_head.linear_cross_entropy(**inputs, memory_budget=budget, **options).loss.backward()


def others():
    for tokens in (1, 131):
        for inputs, name in ((head(tokens, 72, 1001), "linear_logprobs"), (logits(tokens, 1001), "token_logprobs")):
            scores = getattr(loss_head, name)(**inputs, ids=token_ids((tokens,), 7, 1001))
            backward(scores.entropy, scores.id_logprobs)
        backward(loss_head.linear_jsd(**pair(tokens, 72, 1001, bias=True), reduction="none").loss)


def donated_and_hinted():
    for budget in (None, 0, 340_000):
        inputs = head(389, 264, 1001, FP32, ignored=0.1)
        with torch.autocast("cuda", BF16):
            backward(loss_head.linear_logprobs(**inputs, memory_budget=budget).logprobs)
            loss_head.linear_cross_entropy(**inputs, memory_budget=budget).loss.backward()
        frozen = head(389, 264, 1001, ignored=0.1, train=("hidden",))
        scores = loss_head.linear_logprobs(**frozen, memory_budget=budget, differentiate=["entropy"])
        backward(scores.logprobs, scores.entropy)
    out, dz, states = (randn(rows, cols).bfloat16() for rows, cols in ((1001, 264), (4099, 1024), (4099, 264)))
    products.multiply(out, dz[:, :1001].T, states, shares_device=True)


def top_k_and_low_rank():
    for tokens, budget in ((1, None), (389, 0), (389, 700_000)):
        inputs, temperature = head(tokens, 72, 1001, spread=20.0, ignored=0.1 * (tokens > 1)), randn(tokens).abs() + 0.5
        inputs = keywords(inputs | low_rank(inputs, 5)) | {"temperature": temperature, "memory_budget": budget}
        backward(loss_head.linear_logprobs(**inputs, top_k=131).top_logprobs)
        backward(loss_head.linear_logprobs(**inputs, top_k=1).top_logprobs)
        loss_head.linear_cross_entropy(**inputs).loss.backward()
        backward(loss_head.token_logprobs(**logits(tokens, 1001), top_k=3, temperature=temperature).top_logprobs)


def sampled():
    """With the most samples, the larger head's tiles take the exact product."""
    for dtype, width in ((BF16, 264), (FP16, 35), (FP32, 17)):
        for tokens, vocab, budget, count in (
            (1, 257, None, 3),
            (389, 1001, 0, 40),
            (389, 9001, None, 9),
            (389, 9001, None, 10**6),
        ):
            for train in (None, ("hidden",)):
                inputs = head(tokens, width, vocab, dtype, ignored=0.1 * (tokens > 1), train=train)
                backward(loss_head.linear_logprobs(**inputs, memory_budget=budget, grad_samples=count).logprobs)


def one_pass():
    for tokens, budget in ((1, None), (389, 0), (389, 340_000)):
        inputs, ids = head(tokens, 264, 1001, spread=20.0, ignored=0.1 * (tokens > 1)), token_ids((tokens,), 7, 1001)
        options = {"memory_budget": budget, "grad_tolerance": 0.3}
        loss_head.linear_cross_entropy(**inputs, **options).loss.backward()
        options |= {"ids": ids, "outputs": ["tail_logprob"]}
        loss_head.linear_loss(*inputs.values(), lambda scores: scores.tail_logprob, **options).loss.backward()
        terms = {"ce_weight": 1, "tv_weight": 1, "outputs": ["agreement"], "memory_budget": budget}
        loss_head.linear_jsd(**inputs, teacher_logits=randn(tokens, 1001).bfloat16(), **terms).loss.backward()


def pointers():
    products.matmul.has_out_dtype = lambda *_: False
    linear(FP16, 35, skip_ignored=False)
    # A transposed head is read in whole runs of 16 bytes, and this one's last run ends its allocation.
    inputs = head(389, 72, 1008)
    inputs["weight"] = inputs["weight"].T.contiguous().T[:1001]
    backward(loss_head.linear_logprobs(**inputs | {"labels": inputs["labels"] % 1001}).logprobs)


PARTS = {
    "descriptors": lambda: linear(BF16, 264),
    "pointers": pointers,
    "fp32": lambda: linear(FP32, 17),
    "others": others,
    "plans": donated_and_hinted,
    "options": top_k_and_low_rank,
    "sampled": sampled,
    "one pass": one_pass,
}

if __name__ == "__main__":
    PARTS[sys.argv[1]]()
    torch.cuda.synchronize()
    print("launched all", flush=True)
    # Freeing a temporary would meet the fault in a destructor, and abort before the sanitizer has reported it.
    values = torch.zeros(256, device=DEVICE)
    planted_kernel[(1,)](values)
    torch.cuda.synchronize()
