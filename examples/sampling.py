"""Shows what `grad_samples` does to a pretrained model: to one gradient, and to the loss after fine-tuning."""

from __future__ import annotations

import argparse
import copy
from typing import Any

import torch
from torch import Tensor

import loss_head
import setting

TILE = 128  # This many tokens share a sample.
HELD_OUT_BATCHES = 16


def states_and_labels(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    return model.base_model(ids[:, :-1]).last_hidden_state.flatten(0, 1), ids[:, 1:].flatten()


def hidden_gradient(hidden: Tensor, head: Tensor, labels: Tensor, grad_samples: int | None = None) -> Tensor:
    hidden = hidden.detach().requires_grad_()
    loss = loss_head.linear_cross_entropy(hidden, head, labels, grad_samples=grad_samples).loss
    return torch.autograd.grad(loss, hidden)[0].float()


def column_norms(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """Returns, for one tile of tokens, each column's chance of being kept under `grad_samples=1`."""
    shares = (hidden @ head.T).scatter_(1, labels[:, None], -torch.inf).softmax(1)
    return shares.scatter_(1, labels[:, None], 1).norm(dim=0)


def report_one_gradient(model: Any, batches: Tensor) -> None:
    """The operands have bf16's values in FP32, so that sampling and rounding each show alone."""
    with torch.no_grad():
        hidden, labels = states_and_labels(model, batches.flatten(0, 1))
        hidden, head = hidden.bfloat16().float(), model.get_output_embeddings().weight.bfloat16().float()
    norms = torch.stack([column_norms(x, head, y) for x, y in zip(hidden.split(TILE), labels.split(TILE))])
    exact = hidden_gradient(hidden, head.requires_grad_(), labels)
    rounded = hidden_gradient(hidden.bfloat16(), head.bfloat16(), labels)
    print(f"dX of {len(labels)} tokens. In bf16 the exact one is off by {(rounded - exact).norm() / exact.norm():.2%}.")
    print(f"{'grad_samples':>12}{'added error':>14}{f'kept of {len(head)}':>18}")
    for count in (1000, 3000, 10000):
        error = (hidden_gradient(hidden, head, labels, count) - exact).norm() / exact.norm()
        print(f"{count:12}{error:14.2%}{(count * norms).clamp_max(1).mean():18.1%}", flush=True)


def loss_of(model: Any, ids: Tensor, grad_samples: int | None = None) -> Tensor:
    (hidden, labels), head = states_and_labels(model, ids), model.get_output_embeddings().weight
    return loss_head.linear_cross_entropy(hidden, head, labels, grad_samples=grad_samples).loss


@torch.no_grad()
def held_out_loss(model: Any, batches: Tensor) -> float:
    return torch.stack([loss_of(model, ids) for ids in batches]).mean().item()


def fine_tuned(model: Any, batches: Tensor, seed: int, grad_samples: int | None, rate: float) -> Any:
    """The seed orders the sequences and draws the samples. Dropout stays off, so nothing else is random."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    torch.manual_seed(seed)
    sequences = batches.flatten(0, 1)
    for ids in sequences[torch.randperm(len(sequences))].view_as(batches):
        loss_of(model, ids, grad_samples).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=setting.SMALL_MODEL)
    parser.add_argument("--grad-samples", type=setting.count, default=3000)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    setting.add_training_options(parser, steps=200)
    parser.set_defaults(length=TILE // 2)
    arguments, device = parser.parse_args(), setting.choose_device()
    text = setting.read_text(arguments.text)
    model, tokenizer = setting.load_model("--model", arguments.model, arguments.length, device)
    shape = arguments.steps + HELD_OUT_BATCHES, arguments.batch_size, arguments.length + 1
    training, held_out = setting.make_batches(text, tokenizer, shape, device).split([arguments.steps, HELD_OUT_BATCHES])

    print(f"{arguments.model} on {setting.describe(device)}")
    torch.manual_seed(0)
    report_one_gradient(model, held_out)
    print(f"\nThe held-out loss is {held_out_loss(model, held_out):.5f}. After {arguments.steps} steps it is:")
    print(f"{'seed':>4}{'exact':>10}{'sampled':>10}", flush=True)
    for seed in (0, 1):
        exact, sampled = (
            held_out_loss(fine_tuned(model, training, seed, count, arguments.learning_rate), held_out)
            for count in (None, arguments.grad_samples)
        )
        print(f"{seed:4}{exact:10.5f}{sampled:10.5f}", flush=True)


if __name__ == "__main__":
    main()
