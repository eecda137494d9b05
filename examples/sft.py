"""Fine-tunes a pretrained language model on real text with TRL's SFTTrainer, through `patch_trl`."""

from __future__ import annotations

import argparse
import tempfile

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import setting
from loss_head_adapters import patch_trl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=setting.SMALL_MODEL, help="a Hub name or a folder")
    setting.add_training_options(parser, steps=8)
    arguments = parser.parse_args()

    device, text = setting.choose_device(), setting.read_text(arguments.text)
    model, tokenizer = setting.load_pretrained("--model", arguments.model, arguments.length, device)
    shape = arguments.steps + 1, arguments.batch_size, arguments.length
    batches = setting.make_batches(text, tokenizer, shape, device)
    train, held_out = (Dataset.from_dict({"input_ids": b.flatten(0, -2).tolist()}) for b in (batches[:-1], batches[-1]))

    patch = patch_trl()  # The one line.

    print(f"Training {arguments.model} on {setting.describe(device)}, with {patch.loaded}.")
    with tempfile.TemporaryDirectory() as folder:
        options = setting.trainer_options(folder, arguments.steps, arguments.batch_size, device)
        config = SFTConfig(**options, learning_rate=5e-5, max_length=None)
        trainer = SFTTrainer(model, config, train_dataset=train, eval_dataset=held_out, processing_class=tokenizer)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"\nOn a held-out batch the loss went from {before:.4f} to {trainer.evaluate()['eval_loss']:.4f}.")


if __name__ == "__main__":
    main()
