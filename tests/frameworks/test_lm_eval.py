"""lm-eval, from its own command."""

import json

import pytest

pytest.importorskip("lm_eval")

from frameworks import program, save_model, stock_and_served, texts, write_rows

TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_choice": "long", "doc_to_target": 0},
    "one_token": {"output_type": "multiple_choice", "doc_to_choice": "short", "doc_to_target": 1},
    "completion": {"output_type": "loglikelihood", "doc_to_target": " {{long[0]}}"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "prompt"},
}


def test_log_likelihoods_and_perplexity_are_served(tmp_path):
    model, short = save_model(tmp_path / "model"), [["w5", "w9", "w77"]] * 16
    data = write_rows(tmp_path / "rows.jsonl", prompt=texts(0), long=list(zip(texts(1), texts(2))), short=short)
    for name, own in TASKS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": data}, "test_split": "train"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | {"doc_to_text": "prompt"} | own))

    def command(out):
        flags = f"--model hf --device cpu --batch_size 4 --include_path . --tasks {','.join(TASKS)} --log_samples"
        return [program("lm_eval"), *flags.split(), "--model_args", f"pretrained={model}", "--output_path", out]

    def answers(folder, task):
        """Returns every log-likelihood, and whether its text is the greedy one."""
        (path,) = folder.glob(f"*/samples_{task}_*.jsonl")
        rows = [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]
        pairs = [answer if isinstance(answer, list) else [answer, None] for row in rows for answer in row]
        return [float(value) for value, _ in pairs], [is_greedy for _, is_greedy in pairs]

    stock, served = stock_and_served(tmp_path, command, "patch_transformers")
    for task in TASKS:
        (values, greedy), (expected, expected_greedy) = answers(served, task), answers(stock, task)
        assert len(expected) >= 16
        assert (values, greedy) == (pytest.approx(expected, rel=1e-5), expected_greedy)
