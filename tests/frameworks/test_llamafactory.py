"""LLaMA-Factory, from its own command."""

import json

import pytest

pytest.importorskip("llamafactory")

from frameworks import assert_same_trainers, program, save_model, stock_and_served, texts, write_rows

COLUMNS = {
    "sft": {"response": texts(1)},
    "dpo": {"chosen": texts(1), "rejected": texts(2)},
    "kto": {"response": texts(1), "kto_tag": [index % 3 == 0 for index in range(16)]},
}


@pytest.mark.parametrize("stage", COLUMNS)
def test_a_stage_is_served(stage, tmp_path):
    model, columns = save_model(tmp_path / "model"), {"prompt": texts(0), **COLUMNS[stage]}
    entry = {"file_name": write_rows(tmp_path / "rows.jsonl", **columns), "ranking": stage == "dpo"}
    entry["columns"] = {name: name for name in columns} | {"query": None}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": entry}))

    def command(out):
        config = {"model_name_or_path": model, "stage": stage, "do_train": True, "finetuning_type": "full"}
        config |= {"dataset": "rows", "dataset_dir": str(tmp_path), "template": "chatml", "output_dir": str(out)}
        config |= {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
        config |= {"learning_rate": 0.05, "logging_steps": 1, "report_to": "none", "use_cpu": True}
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        return [program("llamafactory-cli"), "train", "config.yaml"]

    adapter = "patch_transformers" if stage == "sft" else "patch_trl"
    assert_same_trainers(model, *stock_and_served(tmp_path, command, adapter))
