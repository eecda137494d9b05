"""Times unedited code that reads a head's output, on the stock head and under `patch_head`, beside the head's GEMMs."""

from __future__ import annotations

import argparse
import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import command_line
import jobs
import timing
from loss_head_adapters import patch_head

_ROWS, _PIECE = 8, 128


def logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits / 0.7).float().log_softmax(-1).gather(-1, labels[..., None]).mean()


def logprobs_and_metrics(logits: Tensor, labels: Tensor) -> Tensor:
    logits = (logits / 0.7).float()
    everything = logits.log_softmax(-1)
    loss = everything.gather(-1, labels[..., None]).mean()
    with torch.no_grad():
        entropy = -(everything.exp() * everything).sum(-1).mean()
        metrics = entropy + (logits.argmax(-1) == labels).float().mean() + logits.mean()
    return loss + 0 * metrics


def pieces(logits: Tensor, labels: Tensor) -> Tensor:
    pairs = zip(logits.flatten(0, 1).split(_PIECE), labels.flatten().split(_PIECE))
    return torch.cat([functional.cross_entropy(*pair, reduction="none") for pair in pairs]).mean()


def rows(logits: Tensor, labels: Tensor) -> Tensor:
    picked = [row.log_softmax(-1).gather(-1, own[:, None]).squeeze(-1) for row, own in zip(logits, labels)]
    return torch.stack(picked).mean()


READS = {read.__name__: read for read in (logprobs, logprobs_and_metrics, pieces, rows)}


def step(read: Callable[[Tensor, Tensor], Tensor], head: nn.Linear, hidden: Tensor, labels: Tensor) -> object:
    return torch.autograd.grad(read(head(hidden), labels), (hidden, head.weight))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reads", nargs="+", choices=READS, default=list(READS))
    parser.add_argument("--rounds", type=int, default=5, help="the median is over this many turns (default: 5)")
    options = parser.parse_args()
    command_line.require_gpu(parser)

    inputs = jobs.make_inputs(jobs.JOBS["logprobs"], torch.device("cuda"))
    assert inputs.weight is not None
    hidden, labels = inputs.rows.detach().unflatten(0, (_ROWS, -1)).requires_grad_(), inputs.labels.view(_ROWS, -1)
    stock = nn.Linear(hidden.shape[-1], len(inputs.weight), bias=False, device="meta")
    stock.weight = nn.Parameter(inputs.weight.detach())
    print(f"{torch.cuda.get_device_name()}; the time over the floor, then the peak in GiB")
    print("| read | floor, ms | stock | patched |\n" + "| --- " * 4 + "|")
    for name in options.reads:
        heads = {"stock": stock, "patched": copy.copy(stock)}
        with patch_head(heads["patched"], strict=True, logits="never"):
            steps = {side: functools.partial(step, READS[name], head, hidden, labels) for side, head in heads.items()}
            steps["patched"]()  # The head learns in its first step what the code reads.
            peaks = {side: timing.peak_gib(each) for side, each in steps.items()}
            times = timing.median_ms({"floor": jobs.floor(inputs)[1], **steps}, options.rounds)
        cells = [f"{times[side] / times['floor']:.2f}, {peaks[side]:.2f}" for side in steps]
        print(f"| `{name}` | {times['floor']:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
