"""litgpt, from its own command."""

import csv
import json

import pytest
import torch

litgpt = pytest.importorskip("litgpt")

import tiny  # noqa: E402
from frameworks import program, save_model, stock_and_served, texts  # noqa: E402

FLAGS = """
--data JSON --data.json_path rows.json --data.val_split_fraction 0.25 --data.num_workers 0 --precision 32-true
--train.epochs 1 --train.max_steps 3 --train.micro_batch_size 2 --train.global_batch_size 4 --train.log_interval 1
--train.lr_warmup_steps 1 --eval.interval 2 --eval.max_new_tokens 3 --eval.max_iters 2
--optimizer {"class_path":"torch.optim.SGD","init_args":{"lr":0.05}}
"""
SIZES = {"padded_vocab_size": 192, "n_layer": 2, "n_head": 4, "n_embd": 32, "block_size": 512}


@pytest.mark.parametrize("method", ["finetune_full", "finetune_lora"])
def test_fine_tuning_is_served(method, tmp_path):
    """Both commands also evaluate and sample. Under LoRA the head gets 128 tokens at a time, so the texts are long."""
    model, config = save_model(tmp_path / "model"), {"name": "tiny", "final_logit_softcapping": 2.0, **SIZES}
    start = litgpt.GPT(litgpt.Config(**config)).state_dict()
    torch.save(start, f"{model}/lit_model.pth")
    (tmp_path / "model/model_config.yaml").write_text(json.dumps(config))
    rows = [{"instruction": prompt, "output": " ".join([answer] * 20)} for prompt, answer in zip(texts(0), texts(1))]
    (tmp_path / "rows.json").write_text(json.dumps(rows))

    def outcome(folder):
        with next(folder.glob("**/metrics.csv")).open() as file:
            logs = [{k: float(row[k]) for k in ("loss", "val_loss") if row.get(k)} for row in csv.DictReader(file)]
        weights = torch.load(folder / "final/lit_model.pth")
        return logs, {name: value - start[name] for name, value in weights.get("model", weights).items()}

    stock, served = stock_and_served(
        tmp_path, lambda out: [program("litgpt"), method, model, *FLAGS.split(), "--out_dir", out], "patch_head"
    )
    tiny.assert_same_training(outcome(served), outcome(stock), error=1e-3)
