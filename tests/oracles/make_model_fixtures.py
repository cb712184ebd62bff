"""Writes tiny seeded checkpoints to tests/fixtures/models, with their scores.

Takes the names of the fixtures to write, or writes all. Also writes their lines of
model_variants.json: other settings for the same weights, and their scores. All scores are those of
`transformers` in float32. Needs torch and transformers.
"""

import copy
import json
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from model_settings import MODELS, VARIANTS, VOCABULARY, Variant

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "models"
SCORED_TOKENS = 150

# The mean and deviation of the tensors whose names end so, where the usual ones would test little.
SPECIAL = {
    "A_log": (-2.0, 1.5),  # from a memory of a few tokens to one of the whole text
    "linear_attn.out_proj.weight": (0.0, 0.05),  # seeded DeltaNets magnify any rounding
    "sinks": (2.0, 1.0),
    "gate_up_proj_bias": (0.0, 4.0),  # reaches gpt-oss's clamps
    "correction_bias": (0.0, 0.2),
    "expert_bias": (0.0, 0.2),
    "layer_scalar": (0.8, 0.1),
    "router.scale": (6.0, 1.0),
    "per_expert_scale": (1.0, 0.3),
    ".D": (1.0, 0.2),
}


def distribution(model_type: str, name: str, tensor: torch.Tensor) -> tuple[float, float]:
    """The usual initial weights are so small that attention and biases would hardly matter."""
    for ending, special in SPECIAL.items():
        if name.endswith(ending):
            return special
    if model_type == "gpt_oss" and name.endswith("experts.down_proj"):
        return 0.0, 0.02
    if tensor.dim() != 1 or not name.endswith("weight"):
        return 0.0, 0.2
    # Gemma 4 leaves it to these to scale the scores.
    if model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.5, 0.1
    adds_one = model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "muse"))
    is_plain = name.endswith("linear_attn.norm.weight") or (
        model_type.startswith("muse") and name.endswith("language_model.norm.weight")
    )
    return 0.0 if adds_one and not is_plain else 1.0, 0.2


def randomize(model: torch.nn.Module, model_type: str) -> None:
    buffers = [each for each in model.named_buffers() if each[0].endswith(tuple(SPECIAL))]
    for name, tensor in [*model.named_parameters(), *buffers]:
        torch.nn.init.normal_(tensor, *distribution(model_type, name, tensor))


def auto_class(config: transformers.PreTrainedConfig) -> Any:
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def score(folder: Path, tokens: torch.Tensor) -> list[float]:
    model = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        logprobs = model(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
    return [round(x, 6) for x in logprobs.gather(1, tokens[1:, None])[:, 0].tolist()]


def write_fixture(name: str, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    torch.manual_seed(sum(name.encode()))
    special = {"bos_token_id": None, "eos_token_id": None}
    settings = {"model_type": name, "vocab_size": VOCABULARY} | special | copy.deepcopy(settings)
    config = transformers.AutoConfig.for_model(**settings)
    model = auto_class(config).from_config(config)
    randomize(model, config.model_type)
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size="80KB" if name == "llama" else "1GB")
    (folder / "generation_config.json").unlink()

    tokens = torch.randint(VOCABULARY, (SCORED_TOKENS,))
    expected = {"tokens": tokens.tolist(), "logprobs": score(folder, tokens)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def score_variant(variant: Variant) -> list[float]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(FOLDER / variant.family, temporary, dirs_exist_ok=True))
        config = json.loads((folder / "config.json").read_text()) | variant.changes
        for key in variant.removed:
            del config[key]
        (folder / "config.json").write_text(json.dumps(config))
        tokens = json.loads((folder / "expected.json").read_text())["tokens"]
        return score(folder, torch.tensor(tokens))


def write_variants(names: list[str]) -> None:
    """The last digits of a score depend on the processor, so other fixtures' lines stay."""
    path = FOLDER.parent / "model_variants.json"
    old = {
        (each["name"], each["family"]): each for each in json.loads(path.read_text())["variants"]
    }
    entries = [
        asdict(each) | {"logprobs": score_variant(each)}
        if each.family in names
        else old[each.name, each.family]
        for each in VARIANTS
    ]
    path.write_text('{"variants": [\n' + ",\n".join(map(json.dumps, entries)) + "\n]}\n")


if __name__ == "__main__":
    chosen = sys.argv[1:] or list(MODELS)
    for fixture in chosen:
        write_fixture(fixture, *MODELS[fixture])
    write_variants(chosen)
