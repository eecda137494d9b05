"""One rank of a job that trains the same models as one process does, and saves what it logged and learned.

Each step's batch holds all of the data, so that the order in which ranks get it does not matter.
"""

import contextlib
import sys
from pathlib import Path

import accelerate
import datasets
import torch
import torch.distributed as dist

import tiny
import trl_runs
from garbage import freeze_imports
from loss_head_adapters import patch_transformers, patch_trl, score

ROWS = 8
ACCUMULATED = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
# One long step: ZeRO-3 holds its weights in bf16 then, which would round a short one away.
AUTOCAST = {"bf16": True, "max_steps": 1, "learning_rate": 10.0}
# The trainer, the model, the rows that have scored tokens, and the trainer's options.
JOBS = {
    "plain": ("plain", {}, ROWS, ACCUMULATED),
    "plain-tied-starved": ("plain", {"tie_word_embeddings": True}, 1, {}),
    "plain-bias-starved": ("plain", {"family": "phi"}, 1, {}),
    "plain-lora": ("plain", {"lora": True}, ROWS, {}),
    "plain-lora-on-the-head": ("plain", {"lora": {"target_modules": ["q_proj", "lm_head"]}}, ROWS, ACCUMULATED),
    "plain-tokens": ("plain", {"lora": {"trainable_token_indices": {"lm_head": [3, 9]}}}, ROWS, {}),
    # The Trainer shifts smoothed labels by the name of the model's class, which FSDP2 changes unless PEFT wraps it.
    "plain-smoothed": ("plain", {"lora": {"modules_to_save": ["lm_head"]}}, ROWS, {"label_smoothing_factor": 0.2}),
    "plain-tied-scored": ("plain", {"tie_word_embeddings": True}, ROWS, {}),
    "plain-autocast": ("plain", {}, ROWS, AUTOCAST),
    "plain-logits-read": ("plain", {}, ROWS, {}),
    "plain-tied-logits-read": ("plain", {"tie_word_embeddings": True}, ROWS, {}),
    "plain-autocast-logits-unread": ("plain", {}, ROWS, AUTOCAST),
    "sft-autocast": ("SFT", {}, ROWS, AUTOCAST),
    "sft": ("SFT", {"tie_word_embeddings": True}, ROWS, ACCUMULATED),
    "sft-bias-starved": ("SFT", {"family": "phi"}, 1, {}),
    "sft-lora": ("SFT", {"lora": True}, ROWS, {}),
    "sft-lora-on-the-head-starved": ("SFT", trl_runs.HEAD_LORA, 1, {}),
    # GKD would divide by all ranks' tokens and then average the ranks, which halves its loss with either head.
    "gkd": ("GKD", {}, ROWS, {"average_tokens_across_devices": False, **ACCUMULATED}),
    "dft-starved": ("SFT", {}, 1, {"loss_type": "dft"}),
    "dpo": ("DPO", {}, ROWS, {}),
    "distillation-starved": ("Distillation", {}, 1, {"beta": 0.5, "pad_to_multiple_of": 8}),
    "distillation-lora-on-the-head": ("Distillation", trl_runs.HEAD_LORA, 1, {"beta": 0.5, "pad_to_multiple_of": 8}),
}


def strategy_options(strategy):
    if strategy == "fsdp2":
        return {"fsdp": True, "fsdp_config": {"version": 2}}
    if strategy == "zero3":
        import deepspeed

        # Compiling its collectives for shared memory would take minutes. Without them it uses gloo's.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        return {
            "deepspeed": {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **dict.fromkeys(automatic, "auto")}
        }
    return {}


def data_for(kind, scored):
    if kind == "DPO":
        return tiny.dataset("preferences", ROWS)
    if kind == "Distillation":
        return tiny.dataset("prompts", ROWS)
    batch = tiny.batch(ROWS, 140 if scored == 1 else 9)  # More than one chunk of tokens.
    batch["labels"][scored:] = -100
    if kind == "GKD":  # Each rank takes its own mean, so all need as many tokens.
        batch["labels"] = batch["input_ids"]
    return datasets.Dataset.from_dict({name: value.tolist() for name, value in batch.items()})


def fix_completions(trainer, data):
    """Sampling would differ with the rank. Only the first prompt's completion is scored."""
    first, prepare = trainer.processing_class(data[0]["prompt"])["input_ids"], trainer._prepare_inputs

    def starved(batch):
        inputs = prepare(batch)
        return inputs | {"completion_mask": inputs["completion_mask"] * (inputs["completion_ids"][:, :1] == 3)}

    trainer._generate_single_turn = lambda prompts, *_, **__: [[3 if ids == first else 2, *ids[:5]] for ids in prompts]
    trainer._prepare_inputs = starved


def override_compute_loss(trainer, reads_logits):
    stock = trainer.compute_loss

    def compute_loss(model, inputs, **options):
        loss, outputs = stock(model, inputs, return_outputs=True, **options)
        return loss + outputs.logits.square().mean() if reads_logits else loss

    trainer.compute_loss = compute_loss


def train_on_scores(trainer, is_stock):
    def compute_loss(model, inputs, **_):
        ids = inputs["input_ids"]
        if is_stock:
            return -model(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).mean()
        return -score(model, {"input_ids": ids}).logprobs.mean()

    trainer.compute_loss, trainer.model_accepts_loss_kwargs = compute_loss, False


def allow_fsdp_on_the_cpu():
    """FSDP2 runs over gloo, but Accelerate chooses it for accelerators alone."""
    start = accelerate.state.AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **options):
        start(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    accelerate.state.AcceleratorState.__init__ = start_with_fsdp


def whole(parameter):
    if hasattr(parameter, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()
    return (parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter).detach().clone()


def run_job(name, folder, ranks, strategy=None):
    """Patched under a strategy, and stock without."""
    freeze_imports()
    kind, config, scored, options = JOBS[name]
    tiny.transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # Or the model would start out in shards.
    model = tiny.model(**{key: value for key, value in config.items() if key != "lora"})
    if lora := config.get("lora"):
        model = tiny.with_lora(model, **{} if lora is True else lora)
    before, data = tiny.trainable(model), data_for(kind, scored)
    teacher = tiny.model(seed=1) if kind in ("DPO", "Distillation") else None
    size = ROWS // ranks // options.get("gradient_accumulation_steps", 1)
    options = {"max_steps": 2, "per_device_train_batch_size": size, **options, **strategy_options(strategy)}
    options |= {"dataset_kwargs": {"skip_prepare_dataset": True}} if kind == "SFT" else {}
    is_refused = kind != "plain" and "on-the-head" in name  # TRL builds such a trainer only under the patch.
    if is_refused and strategy is None:
        trl_runs.with_summed_weight(model)
    with patch_trl(warm_up=False) if is_refused and strategy is not None else contextlib.nullcontext():
        if kind == "GKD":
            trainer = trl_runs.trainer(kind, model, folder, data, **options)
        else:
            trainer = tiny.trainer(kind, model, folder, data, teacher, **options)
    if kind == "Distillation":
        fix_completions(trainer, data)
    if "logits" in name:
        override_compute_loss(trainer, name.endswith("-read"))
    if name.endswith("-scored"):
        train_on_scores(trainer, strategy is None)
    calls, declined = [], 0
    if strategy is None:
        trainer.train()
    else:
        settings = {"warm_up": False, "strict": True, "memory_budget": 100_000}
        patch = patch_transformers(model, **settings) if kind == "plain" else patch_trl(**settings)
        with tiny.watching(patch) as calls:
            trainer.train()
        declined = sum(patch.stats.declined.values())
    after = {key: whole(value) for key, value in trainer.model.named_parameters() if value.requires_grad}
    losses = [{"loss": entry.get("loss", entry.get("train_loss"))} for entry in tiny.logged(trainer)]
    head = next(trainer.model.lm_head.parameters())
    return {
        "training": (losses, {key: after[key] - before[key] for key in before}),
        "calls": len(calls),
        "declined": declined,
        "backend": dist.get_backend() if dist.is_initialized() else None,
        "wrapper": type(trainer.model_wrapped).__name__,
        "head is sharded": (head.to_local() if hasattr(head, "to_local") else head).numel() < tiny.VOCAB * tiny.WIDTH,
    }


if __name__ == "__main__":
    strategy, folder = sys.argv[1:]
    if tiny.DEVICE.type == "cpu":
        allow_fsdp_on_the_cpu()
    results = {name: run_job(name, folder, 2, strategy) for name in JOBS}
    torch.save(results, Path(folder, f"rank-{dist.get_rank()}.pt"))
    dist.destroy_process_group()
