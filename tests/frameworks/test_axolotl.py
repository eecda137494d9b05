"""Axolotl, from its own command."""

import json

import pytest

pytest.importorskip("axolotl")

from frameworks import assert_same_trainers, program, save_model, stock_and_served, texts, write_rows

HELPERS = """
def even_words(completion_ids, **_):
    return [sum(word % 2 == 0 for word in ids) / 2 for ids in completion_ids]

def prompts(cfg, *args, **kwargs):
    return lambda example, tokenizer=None: {"prompt": example["prompt"]}, {"remove_columns": ["chosen", "rejected"]}
"""
GRPO = {"reward_funcs": ["helpers.even_words"], "num_generations": 2, "max_completion_length": 6, "beta": 0.1}
METHODS = {
    "sft": ({"type": "completion", "field": "chosen"}, {}),
    "dpo": ({"type": "chatml.prompt_pairs"}, {"rl": "dpo"}),
    "grpo": ({"type": "helpers.prompts"}, {"rl": "grpo", "trl": GRPO | {"use_vllm": False, "temperature": 0.7}}),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_is_served(method, tmp_path):
    model, (dataset, own) = save_model(tmp_path / "model"), METHODS[method]
    data = write_rows(tmp_path / "rows.jsonl", prompt=texts(0), chosen=texts(1), rejected=texts(2))
    (tmp_path / "helpers.py").write_text(HELPERS)

    def command(out):
        config = {"base_model": model, "output_dir": str(out), "sequence_len": 64, "seed": 0, "dataset_num_proc": 1}
        config["datasets"] = [{"path": data, "ds_type": "json", "split": "train", **dataset}]
        config |= {"max_steps": 3, "micro_batch_size": 2, "gradient_accumulation_steps": 2, "optimizer": "sgd"}
        config |= {"learning_rate": 0.05, "lr_scheduler": "constant", "logging_steps": 1, "save_steps": 3}
        config |= {"bf16": False, "fp16": False, "tf32": False, "dataloader_num_workers": 0}
        (tmp_path / "config.yaml").write_text(json.dumps(config | own))
        return [program("axolotl"), "train", "config.yaml", "--launcher", "python"]

    adapter = "patch_transformers" if method == "sft" else "patch_trl"
    assert_same_trainers(model, *stock_and_served(tmp_path, command, adapter, AXOLOTL_DO_NOT_TRACK=1))
