"""Trains a small draft head for speculative decoding, and prints how often the target model would accept its tokens.

The head reads the target's hidden state at one position and the embedding of the next token. From those it predicts
the target's next hidden state, which it projects with the target's own frozen `lm_head`.
"""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn

import loss_head
import setting


class DraftHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * width, width)
        self.mlp = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, states: Tensor, embeddings: Tensor) -> Tensor:
        both = torch.cat([nn.functional.rms_norm(part, part.shape[-1:]) for part in (states, embeddings)], -1)
        return self.linear(both) + self.mlp(both)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=setting.SMALL_MODEL, help="the target: a Hub name or a folder")
    setting.add_training_options(parser, steps=60)
    arguments = parser.parse_args()

    device, text = setting.choose_device(), setting.read_text(arguments.text)
    target, tokenizer = setting.load_model("--model", arguments.model, arguments.length, device)
    shape = arguments.steps + 1, arguments.batch_size, arguments.length
    held_out, *batches = setting.make_batches(text, tokenizer, shape, device)
    weight = target.requires_grad_(False).get_output_embeddings().weight
    torch.manual_seed(0)
    draft = DraftHead(weight.shape[1]).to(device)

    def distance(ids: Tensor) -> loss_head.Divergence:
        """The total variation has little gradient while the draft is poor, so the forward KL goes with it."""
        states = target.base_model(ids).last_hidden_state
        predicted = draft(states[:, :-1], target.get_input_embeddings()(ids[:, 1:]))
        return loss_head.linear_jsd(predicted, weight, states[:, 1:], weight, beta=0, jsd_weight=0.2, tv_weight=1.0)

    print(
        f"A draft head learns from {arguments.model} on {setting.describe(device)}.\n\nstep  held-out acceptance rate"
    )
    optimizer = torch.optim.AdamW(draft.parameters(), lr=1e-3)
    for step in range(arguments.steps + 1):
        if step % 10 == 0 or step == arguments.steps:
            with torch.no_grad():
                variation = distance(held_out).total_variation
            assert variation is not None
            print(f"{step:4}  {1 - variation:.1%}", flush=True)
        if step < arguments.steps:
            distance(batches[step]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()
