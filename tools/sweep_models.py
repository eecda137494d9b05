"""Compares one stock and one patched FP32 step on a tiny random model of each language model in transformers.

It exits with 1 if a patched step is wrong, or if a class in served_models.txt is no longer served.
"""

from __future__ import annotations

import argparse
import collections
import inspect
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

# Without a GPU or Triton's interpreter, the kernels take the torch backend.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from loss_head_adapters import patch_head, patch_transformers

SERVED = Path(__file__).with_name("served_models.txt")
MAPPINGS = r"MODEL_FOR_(.*_LM|.*_TO_TEXT|SPEECH_SEQ_2_SEQ|PRETRAINING|CTC|TEXT_TO_WAVEFORM|VISUAL_Q.*)_MAPPING_NAMES"
PATCHES = {"transformers": patch_transformers, "head": lambda model: patch_head(model.get_output_embeddings())}
MAX_PARAMETERS, TOLERANCE, VOCABULARY, TOKENS = 150_000_000, 1e-4, 512, 16
# The sweep tries these layers, widths, heads and head sizes in turn. With 0 layers, a model keeps all of its own.
SHAPES = [(2, 256, 2, 128), (6, 256, 2, 128), (2, 128, 2, 64), (2, 256, 4, 128), (0, 128, 2, 64), (0, 256, 2, 128)]
DEPTH = r"(^|_)(hidden|encoder|decoder|n|num)_layers?$|^(layers|depth|num_blocks)$"
WIDTH = (
    r"(hidden|intermediate|embedding|output|input)_size|^(d_(model|ff|inner|latents)|n_embd|dff|dim|dim_ff|lru_width)$"
    r"|(hidden|emb|embed|embedding|ffn|mlp|proj|projection|out|output|expert|codebook|condition)_dim$|upsample_groups"
)
# Default configs leave these fields to the checkpoint, but the model needs them.
TOKEN_IDS = dict.fromkeys(["pad_token_id", "decoder_start_token_id", "vision_start_token_id"], 1)
UNSET: dict[str, Any] = {**TOKEN_IDS, "image_token_index": 3, "video_token_index": 4, "vocab_size": VOCABULARY}
UNSET |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_key_value_heads": 2}
UNSET |= {"vocabulary_map": {"<image>": 3}, "default_language": "en_XX", "hash_seed": 0, "sliding_window": 4096}


def class_names() -> list[str]:
    mappings = [mapping for name, mapping in vars(modeling_auto).items() if re.fullmatch(MAPPINGS, name)]
    entries = [entry for mapping in mappings for entry in mapping.values()]
    return sorted({name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)})


def shrunk(fields: dict[str, Any], layers: int, width: int, heads: int, head_size: int) -> dict[str, Any]:
    """Returns the fields of a tiny config, given those of the default one."""
    depths = {value for name, value in fields.items() if type(value) is int and re.search(DEPTH, str(name))}
    limits = {  # The first pattern that is found in a field's name gives its largest value.
        DEPTH: layers or sys.maxsize,
        r"^mamba_(n|num)_heads$|experts$|expert_num$|num_filters": 4,
        r"key_value_heads|index_num_heads|per_tok|(?<!index_)top_?k$|^moe_k$": 2,
        r"heads?$|query_groups|attention_num_groups": heads,
        r"^(n_groups?|topk_group|mamba_n_?groups)$": 1,
        r"vocab(_size)?(_base|_per_layer_input)?$|codebook_size": VOCABULARY,
        r"mamba_d_ssm|attention_hidden_size": 2 * width,
        WIDTH: width,
        r"(state_size|d_state|_rank)$|^(mamba_)?chunk_size": 16,
        r"max_position_embeddings": 4096,
    }

    def small(name: str, value: Any) -> Any:
        if isinstance(value, dict):  # A config's settings for single layers are keyed by their numbers.
            kept = {key: value[key] for key in value if not (layers and str(key).isdigit() and int(key) >= layers)}
            return shrunk(kept if name == "per_layer_config" else value, layers, width, heads, head_size)
        if isinstance(value, (list, tuple)):
            return type(value)(
                small(name, entry) for entry in (value[: layers or None] if len(value) in depths else value)
            )
        if re.search(r"head_?dim$|d_head$|^d_kv$|kv_channels|head_size$", name) and "qk_rope_head_dim" not in fields:
            return head_size if value or name == "head_dim" else value
        if isinstance(value, float) and "drop" in name:  # Reformer's dropout ignores the seed.
            return 0.0
        if name == "init_std":  # Large weights saturate attention, which magnifies rounding errors.
            return 0.02
        if type(value) is not int:
            return UNSET.get(name) if value is None else value
        if re.search(r"(token_ids|_index|_id)$", name):
            return value if value < VOCABULARY else VOCABULARY - 1 - value % 100
        if re.fullmatch(r"(decoder_)?vocab_size", name):
            return VOCABULARY
        return min(value, next((limit for pattern, limit in limits.items() if re.search(pattern, name)), value))

    return {name: small(str(name), value) for name, value in fields.items()}


def build(model_class: Any, shape: tuple[int, ...]) -> Any:
    default = model_class.config_class()
    fields = {**TOKEN_IDS, **shrunk(default.to_dict(), *shape), "use_cache": False, "axial_pos_embds": False}
    if "is_decoder" in fields and re.search("CausalLM|LMHead", model_class.__name__):
        fields["is_decoder"] = True
    config = type(default).from_dict(fields)
    with torch.device("meta"):
        outline = model_class(config)
    if (count := sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))) > MAX_PARAMETERS:
        raise MemoryError(f"it has {count:,} parameters after shrinking")
    transformers.set_seed(0)
    model = model_class(config).float().train()
    # Small logits would hide a missing cap, and zeros a missing bias. Some models keep that bias outside the head.
    weights = head.parameters() if (head := model.get_output_embeddings()) is not None else ()
    biases = [each for name, each in model.state_dict().items() if name.endswith("bias") and each.numel() == VOCABULARY]
    for tensor in (*weights, *biases):
        torch.nn.init.normal_(tensor, std=0.2)
    return model


def batches(model: Any) -> list[dict[str, Tensor]]:
    """Returns batches to try in turn: text alone, and then text with the other inputs that the model takes."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]

    def field(*names: str, default: int) -> int:
        values = (getattr(each, name, None) for each in configs for name in names)
        return next((value for value in values if isinstance(value, int)), default)

    (tokens, labels), side = torch.randint(5, 25, (2, 2, TOKENS)), field("image_size", default=224)
    labels[0, -3:] = -100
    bins = field("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    text, images = {"input_ids": tokens}, {"pixel_values": torch.randn(2, 3, side, side)}
    choices = [
        text,
        {**text, "decoder_input_ids": tokens},
        {"input_values": torch.randn(2, 16000)},
        {"input_features": torch.randn(2, 128, bins)},
        {"input_features": torch.randn(2, bins, 2 * field("max_source_positions", default=64))},
        {**text, **images},
        images,
    ]
    extras = dict.fromkeys(["next_sentence_label", "sentence_order_label"], torch.tensor([0, 1]))
    extras |= {"qformer_input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    extras |= {"mm_token_type_ids": torch.zeros_like(tokens), "bbox": tokens.new_zeros(2, TOKENS, 4)}
    extras = {name: value for name, value in extras.items() if name in takes}
    fitting = [inputs for inputs in choices if set(inputs) <= set(takes)]
    return [{**inputs, **(extras if "input_ids" in inputs else {}), "labels": labels} for inputs in fitting]


def step(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the loss and each parameter's gradient, and leaves the model as it was."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    model.zero_grad()
    transformers.set_seed(1)
    loss = model(**{name: value.clone() for name, value in batch.items()}).loss.sum()
    loss.backward()
    for buffer, before in buffers:
        buffer.data.copy_(before)
    return {"the loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def stock_step(name: str) -> tuple[Any, dict[str, Tensor], dict[str, Tensor]]:
    """Returns the first model and batch that run, and their results. Otherwise it raises the first error."""
    errors: list[Exception] = []
    for shape in SHAPES:
        try:
            model = build(getattr(transformers, name), shape)
        except Exception as error:
            errors.append(error)
            continue
        if model.get_output_embeddings() is None:
            raise LookupError("get_output_embeddings() returns None")
        for batch in batches(model):
            try:
                step(model, batch)  # Some models rebuild their modules in their first call.
                results = step(model, batch)
                if not all(value.isfinite().all() for value in results.values()):
                    raise FloatingPointError("the stock step is not finite")
                return model, batch, results
            except Exception as error:
                errors.append(error)
    raise errors[0] if errors else LookupError("it takes none of the sweep's inputs")


def difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    if actual.keys() != expected.keys():
        return f"only one step has a gradient for {min(actual.keys() ^ expected.keys())}"
    # A gradient that is zero in theory holds only rounding errors, whose size depends on the other gradients.
    floor = 1e-3 * max(value.norm() for value in list(expected.values())[1:])
    for name, value in expected.items():
        error = (actual[name] - value).norm() / (value.norm() + (floor if value.ndim else 0))
        if not error <= TOLERANCE:
            return f"{name} has a relative error of {error:.1e}"
    return None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def judge(patch_name: str, model: Any, batch: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[str, str]:
    """Returns the verdict on the patched step, and its reason."""
    try:
        patch = PATCHES[patch_name](model)
    except TypeError as error:
        return "declined", describe(error)
    with patch:
        try:
            fault = difference(step(model, batch), expected)
        except Exception as error:
            fault = describe(error)
    if fault:
        return "wrong", fault
    if patch.stats.declined or not patch.stats.served:
        return "declined", "; ".join(patch.stats.declined) or "the kernels did not run, and the patch gives no reason"
    return "served", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", help="the classes to run, such as LlamaForCausalLM; by default, all")
    parser.add_argument("--patch", choices=PATCHES, default="transformers", help="patch_transformers or patch_head")
    parser.add_argument("--write", action="store_true", help=f"rewrite {SERVED.name} from a run of all classes")
    options = parser.parse_args()
    if options.write and options.classes:
        parser.error("--write needs a run of all classes")
    if unknown := set(options.classes) - set(class_names()):
        parser.error(f"transformers {transformers.__version__} has no language model {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = {}
    for name in options.classes or class_names():
        try:
            stock = stock_step(name)
        except Exception as error:
            verdicts[name], reason = "not run", describe(error)
        else:
            verdicts[name], reason = judge(options.patch, *stock)
        print(f"{verdicts[name]:<9} {name}  {reason}".rstrip(), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in collections.Counter(verdicts.values()).most_common()))
    served = {name for name, verdict in verdicts.items() if verdict == "served"}
    release = f"transformers {transformers.__version__}"
    if options.write:
        SERVED.write_text("\n".join([f"# The classes that are served, with {release}.", *sorted(served), ""]))
    heading, *listed = SERVED.read_text().splitlines()
    if lost := [name for name in listed if name not in served and (name in verdicts or not options.classes)]:
        print(f"No longer served, with {release}: {' '.join(lost)}\n{SERVED.name} says: {heading}")
    return int(bool(lost) or "wrong" in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
