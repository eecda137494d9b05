"""Tiny random models, data and trainers from the real libraries."""

import contextlib

import pytest
import torch

from harness import DEVICE

transformers = pytest.importorskip("transformers")

VOCAB, WIDTH = 160, 32
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # The default leaves every distribution flat, and a wrong scale unseen.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


def model(family="llama", seed=0, **options):
    torch.manual_seed(seed)
    sizes = {name: value for name, value in (SIZES | options).items() if value is not None}
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE)


def bart():
    """An encoder-decoder, which adds a bias after its head."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=VOCAB, d_model=WIDTH, init_std=0.2, **halves)
    built = transformers.BartForConditionalGeneration(config)
    built.final_logits_bias.normal_()
    return built.to(DEVICE)


def with_lora(base, **options):
    import peft

    options = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **options}
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def tokenizer():
    import tokenizers

    words = {"<pad>": 0, "<end>": 1} | {f"w{index}": index for index in range(2, VOCAB)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def batch(rows=2, length=9, seed=0):
    ids = torch.randint(2, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def dataset(kind, rows=16, length=9):
    """`kind` is a TRL dataset type, or "tokens"."""
    import datasets

    if kind == "tokens":
        return datasets.Dataset.from_dict({name: value.tolist() for name, value in batch(rows, length).items()})

    def texts(seed):
        ids = batch(rows, length, seed)["input_ids"].tolist()
        return ["".join(f" w{word}" for word in row[: length - index % 4]) for index, row in enumerate(ids)]

    columns = {
        "prompts": {},
        "completions": {"completion": texts(1)},
        "preferences": {"chosen": texts(1), "rejected": texts(2)},
        "judged": {"completion": texts(1), "label": [index % 3 == 0 for index in range(rows)]},
    }
    return datasets.Dataset.from_dict({"prompt": texts(0), **columns[kind]})


def arguments(folder, **options):
    """Adam would blow rounding noise up to the size of a step."""
    return {
        "output_dir": str(folder),
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": DEVICE.type == "cpu",
        "gradient_checkpointing": False,
        **options,
    }


def even_words(completion_ids, **_):
    return [sum(word % 2 == 0 for word in ids) / 2 for ids in completion_ids]


def trainer(name, student, folder, data=None, teacher=None, **options):
    """`name` is "plain", for transformers' own, or the start of the name of one of TRL's."""
    options = arguments(folder, **options)
    if name == "plain":
        config = transformers.TrainingArguments(**options)
        return transformers.Trainer(student, config, train_dataset=data or dataset("tokens"))
    import trl

    kind = {"SFT": "completions", "DPO": "preferences", "KTO": "judged"}.get(name, "prompts")
    others = {"train_dataset": data or dataset(kind), "processing_class": tokenizer()}
    if kind == "prompts":
        options = {"max_completion_length": 6, **options}
    if name in ("GRPO", "RLOO"):
        options, others = {"num_generations": 2, "beta": 0.0, **options}, {"reward_funcs": even_words, **others}
    if teacher is not None:
        others["teacher_model" if name == "Distillation" else "ref_model"] = teacher
    return getattr(trl, f"{name}Trainer")(student, args=getattr(trl, f"{name}Config")(**options), **others)


def logged(trained):
    """What a trainer logged, without times and rates."""
    clocks = ("time", "per_second", "flos", "mfu", "perf/")
    return [{k: v for k, v in entry.items() if not any(c in k for c in clocks)} for entry in trained.state.log_history]


def trainable(module):
    return {name: value.detach().clone() for name, value in module.named_parameters() if value.requires_grad}


def train(trained):
    """The logs, and how far each parameter moved."""
    before = trainable(trained.model)
    trained.train()
    return logged(trained), {name: value - before[name] for name, value in trainable(trained.model).items()}


def assert_same_tensors(actual, expected, error=2e-4):
    """In norm. Beside the largest, a tensor of rounding noise counts as right."""
    assert actual.keys() == expected.keys()
    largest = max(value.norm() for value in expected.values())
    assert largest > 0
    for name, reference in expected.items():
        assert (actual[name] - reference).norm() <= error * max(reference.norm(), largest / 30), name


def assert_same_training(actual, expected, error=2e-4):
    assert len(expected[0]) > 1
    for entry, reference in zip(actual[0], expected[0], strict=True):
        assert entry == pytest.approx(reference, rel=error, abs=error / 10, nan_ok=True), (entry, reference)
    assert_same_tensors(actual[1], expected[1], error)


@contextlib.contextmanager
def watching(patch):
    """The calls that reach the real kernels, as (function, keywords), while `patch` lasts."""
    calls, kernels = [], patch.loaded.kernels

    def watch(name, real):
        setattr(kernels, name, lambda *args, **options: (calls.append((name, options)), real(*args, **options))[1])

    for name in ("token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"):
        watch(name, getattr(kernels, name))
    with patch:
        yield calls


def called(calls):
    return {name for name, _ in calls}
