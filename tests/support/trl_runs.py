"""Runs of TRL's trainers that must be served, in whichever release of TRL is installed."""

import contextlib
import copy
import importlib
import importlib.util
import random
import types
import warnings

import pytest
import torch

import loss_head
import tiny
from garbage import freeze_imports
from loss_head_adapters import FallbackWarning, patch_trl
from patching import no_logits

CE, LOGPROBS, JSD = "linear_cross_entropy", "linear_logprobs", "linear_jsd"
GEMMA = {"family": "gemma2", "head_dim": 8, "final_logit_softcapping": 2.0}
COHERE = {"family": "cohere", "logit_scale": 0.5}
HEAD_LORA = {"lora": {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 6}}
SAMPLING = "OnlineDPO", "GRPO", "RLOO"
# The trainer, its student, its options, and the functions that it must reach.
RUNS = {
    "nll": ("SFT", GEMMA, {"loss_type": "nll"}, {LOGPROBS}),
    "nll-head-lora": ("SFT", HEAD_LORA, {"loss_type": "nll"}, {LOGPROBS}),
    "nll-smoothed": ("SFT", {}, {"loss_type": "nll", "label_smoothing_factor": 0.1}, {CE, LOGPROBS}),
    "dft": ("SFT", {"family": "phi"}, {"loss_type": "dft"}, {LOGPROBS}),
    "chunked": ("SFT", GEMMA, {"loss_type": "chunked_nll"}, {CE}),
    "chunked-bias": ("SFT", {"family": "phi"}, {"loss_type": "chunked_nll"}, {CE}),
    "gkd": ("GKD", COHERE, {"beta": 0.3}, {JSD}),
    "gkd-forward-kl": ("GKD", {"family": "phi"}, {"beta": 0.0, "gradient_checkpointing": True}, {JSD}),
    "orpo": ("ORPO", GEMMA, {}, {LOGPROBS}),
    "orpo-head-lora": ("ORPO", HEAD_LORA, {}, {LOGPROBS}),
    "cpo": ("CPO", {"family": "phi"}, {}, {LOGPROBS}),
    "simpo": ("CPO", COHERE, {"loss_type": "simpo", "cpo_alpha": 0.0}, {LOGPROBS}),
    "dpo": ("DPO", GEMMA, {}, {LOGPROBS}),
    "dpo-precomputed": ("DPO", {}, {"precompute_ref_log_probs": True}, {LOGPROBS}),
    "dpo-sft": ("DPO", COHERE, {"loss_type": ["sigmoid", "sft"]}, {LOGPROBS}),
    "kto": ("KTO", {"family": "phi", "lora": {}}, {}, {LOGPROBS}),
    "grpo": ("GRPO", GEMMA, {"beta": 0.1, "temperature": 0.7, "num_iterations": 2}, {LOGPROBS}),
    "rloo": ("RLOO", {"lora": {}}, {"beta": 0.1, "temperature": 1.3}, {LOGPROBS}),
    "online-dpo": ("OnlineDPO", COHERE, {}, {LOGPROBS}),
    "online-dpo-head-lora": ("OnlineDPO", HEAD_LORA, {}, {LOGPROBS}),
}


def fit_to_transformers():
    """TRL 0.24 takes the pairs that transformers 5 returns for its optional packages to be True, and imports those."""
    names = vars(importlib.import_module("trl.import_utils"))
    names |= {name: value[0] for name, value in names.items() if name.endswith("_available") and type(value) is tuple}


def student(lora=None, **config):
    model = tiny.model(**config)
    return model if lora is None else tiny.with_lora(model, **lora)


def with_summed_weight(model):
    """Shows stock TRL a plain head, whose weight has PEFT's adapter added to it."""
    head = model.get_output_embeddings()

    def summed():
        if not hasattr(head, "lora_A"):
            return types.SimpleNamespace(weight=head.weight, bias=None)
        names = [] if head.disable_adapters else head.active_adapters
        change = sum(head.scaling[name] * head.lora_B[name].weight @ head.lora_A[name].weight for name in names)
        return types.SimpleNamespace(weight=head.weight + change, bias=head.bias)

    model.get_base_model().get_output_embeddings = summed
    return model


def classes(kind):
    """Returns the trainer and its configuration, which TRL has moved between releases."""
    name = f"trl.experimental.{'online_dpo' if kind == 'OnlineDPO' else kind.lower()}"
    is_experimental = kind not in ("SFT", "DPO", "KTO", "GRPO", "RLOO") and importlib.util.find_spec(name) is not None
    module = importlib.import_module(name if is_experimental else "trl")
    return getattr(module, f"{kind}Trainer"), getattr(module, f"{kind}Config")


def reference_of(model):
    """Returns a reference model that differs from the policy, so that a loss which leaves it out is wrong."""
    reference = copy.deepcopy(model)
    with torch.no_grad():
        reference.get_output_embeddings().weight.mul_(0.9)
    return reference


def collate_for_gkd(rows):
    ids = torch.tensor([row["input_ids"] for row in rows])
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids), "prompts": ids[:, :2]}


def trainer(kind, model, folder, data=None, **options):
    trainer_class, config_class = classes(kind)
    options = tiny.arguments(folder, **{"max_steps": 2, "gradient_accumulation_steps": 2, **options})
    rows = "prompts" if kind in SAMPLING else {"SFT": "completions", "GKD": "tokens", "KTO": "judged"}.get(kind)
    rows = rows or "preferences"
    others = {"train_dataset": data or tiny.dataset(rows), "processing_class": tiny.tokenizer()}
    if kind == "GKD":
        options["lmbda"] = 0.0
        others |= {"teacher_model": tiny.model(seed=1, hidden_size=48, **GEMMA), "data_collator": collate_for_gkd}
    elif kind == "OnlineDPO":
        options["max_new_tokens"] = 6
        others["reward_funcs"] = tiny.even_words
    elif kind in SAMPLING:
        options |= {"max_completion_length": 6, "num_generations": 2}
        others["reward_funcs"] = tiny.even_words
    elif kind in ("DPO", "KTO"):
        others["ref_model"] = None if hasattr(model, "peft_config") else reference_of(model)
    elif kind != "SFT":
        options |= {"max_length": 1024, "remove_unused_columns": False}
    if not hasattr(model, "warnings_issued"):  # TRL 0.24 writes to this, which transformers 5 has dropped.
        model.warnings_issued = {}
    if kind in ("GRPO", "RLOO") and not hasattr(model, "peft_config"):  # These load their reference by its name.
        reference_of(model).save_pretrained(f"{folder}/reference")
        model.config._name_or_path = f"{folder}/reference"
    return trainer_class(model=model, args=config_class(**options), **others)


def build(name, folder, **more):
    kind, config, options, _ = RUNS[name]
    return trainer(kind, student(**config), folder, **options | more)


def train(built):
    random.seed(0)
    torch.manual_seed(0)
    return tiny.train(built)


@contextlib.contextmanager
def serving(functions, makes_logits=False, **load_options):
    """Checks that a patch serves what runs inside with exactly these functions, and declines nothing."""
    with warnings.catch_warnings(), tiny.watching(patch := patch_trl(warm_up=False, **load_options)) as calls:
        warnings.simplefilter("error", FallbackWarning)
        with contextlib.nullcontext() if makes_logits else no_logits():
            yield calls
    assert tiny.called(calls) == functions
    assert (patch.stats.served, patch.stats.declined) == (len(calls), {})


def check(name, folder):
    freeze_imports()
    expected = train(build(name, folder))
    with serving(RUNS[name][-1], makes_logits=RUNS[name][0] in SAMPLING):  # Sampling needs the last token's logits.
        tiny.assert_same_training(train(build(name, folder)), expected)


@contextlib.contextmanager
def scored_tokens():
    """How many tokens each call of the kernels has scored, other than those of `linear_jsd`."""
    counts = []

    def counting(real):
        def function(hidden, weight, labels, **options):
            counts.append(int((labels != options["ignore_index"]).sum()))
            return real(hidden, weight, labels, **options)

        return function

    with pytest.MonkeyPatch.context() as edits:
        for name in (CE, LOGPROBS):
            edits.setattr(loss_head, name, counting(getattr(loss_head, name)))
        yield counts


def check_evaluation(built, data, functions):
    """The loss alone is served. `predict` gets the stock logits, and so does a caller that reads the outputs."""
    built.evaluate(data)
    expected, batch = built.predict(data), built._prepare_inputs(next(iter(built.get_test_dataloader(data))))
    logits = built.compute_loss(built.model, dict(batch), return_outputs=True)[1].logits
    for metrics in built._metrics.values():
        metrics.clear()
    with serving(functions):
        built.evaluate(data)
    stock, ours = tiny.logged(built)
    assert ours == pytest.approx(stock, rel=1e-5)
    with patch_trl(warm_up=False, strict=True) as patch:
        torch.testing.assert_close(built.predict(data).predictions, expected.predictions)
        assert sum(patch.stats.declined.values()) == 1 + (len(data) - 1) // built.args.eval_batch_size
    with patch_trl(warm_up=False, strict=True) as patch:
        outputs = built.compute_loss(built.model, dict(batch), return_outputs=True)[1]
        with pytest.warns(FallbackWarning, match="pow needs dense logits"):
            torch.testing.assert_close(outputs.logits.square(), logits.square())
        assert patch.stats.served > 0
        assert patch.stats.declined == {"pow needs dense logits": 1}
