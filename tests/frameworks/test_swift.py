"""ms-swift, from its own command."""

import pytest

pytest.importorskip("swift")

from frameworks import assert_same_trainers, program, save_model, stock_and_served, texts, write_rows

REWARD = """
from swift.rewards import ORM, orms
class EvenWords(ORM):
    def __call__(self, completions, **_):
        return [sum(word[-1] in "02468" for word in text.split()) / 2 for text in completions]
orms["even_words"] = EvenWords
"""
COMMON = """
--use_cpu true --use_hf true --check_model false --model_type llama --template chatml --tuner_type full
--torch_dtype float32 --bf16 false --fp16 false --max_steps 3 --per_device_train_batch_size 2
--gradient_accumulation_steps 2 --optim sgd --learning_rate 0.05 --logging_steps 1 --report_to none
--dataloader_num_workers 0
"""
METHODS = {
    "sft": "sft",
    "dpo": "rlhf --rlhf_type dpo",
    "grpo": "rlhf --rlhf_type grpo --external_plugins reward.py --reward_funcs even_words --num_generations 2 "
    "--max_completion_length 6 --temperature 0.7 --log_entropy true",
}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_is_served(method, tmp_path):
    model, columns = save_model(tmp_path / "model"), {"query": texts(0), "response": texts(1)}
    data = write_rows(tmp_path / "rows.jsonl", **columns, **{"rejected_response": texts(2)} if method == "dpo" else {})
    (tmp_path / "reward.py").write_text(REWARD)

    def command(out):
        words = (METHODS[method] + COMMON).split()
        return [program("swift"), *words, "--model", model, "--dataset", data, "--output_dir", out]

    adapter = "patch_transformers" if method == "sft" else "patch_trl"
    assert_same_trainers(model, *stock_and_served(tmp_path, command, adapter, MODELSCOPE_CACHE=tmp_path / "cache"))
