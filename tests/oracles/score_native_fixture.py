"""Writes expected.json for a folder that `bitsift quantize` made from a seeded model.

Usage: score_native_fixture.py ORIGINAL FOLDER

It decodes the folder by docs/users/quantized-folder.md alone, and scores it with `transformers`.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def decode(tensors: dict[str, torch.Tensor], module: str, name: str, columns: int) -> torch.Tensor:
    match = re.fullmatch(r"(iq4|int4\+4|int\d)g(\d+)", name)
    if match is None:
        sys.exit(f"this script does not know {name}")
    bits = 8 if match[1] == "int4+4" else int(match[1][-1])
    stream = (tensors.pop(f"{module}.codes").long()[..., None] >> torch.arange(8) & 1).flatten(1)
    codes = (stream[:, : columns * bits].unflatten(1, (columns, bits)) << torch.arange(bits)).sum(2)
    zero = 136 if match[1] == "int4+4" else 1 << (bits - 1)
    values = torch.tensor(IQ4)[codes] if match[1] == "iq4" else codes - zero
    scales = tensors.pop(f"{module}.scales").float().repeat_interleave(int(match[2]), 1)
    return values * scales[:, :columns] * tensors.pop(f"{module}.row_factors")[:, None]


def load(folder: Path) -> torch.nn.Module:
    config = json.loads((folder / "config.json").read_text())
    tensors: dict[str, torch.Tensor] = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(shard)
    is_gpt2 = config["model_type"] == "gpt2"
    for name, entry in config.pop("quantization_config")["tensors"].items():
        weight = decode(tensors, name.removesuffix(".weight"), entry["format"], entry["shape"][-1])
        weight = weight.reshape(entry["shape"])
        tensors[name] = weight.T.contiguous() if is_gpt2 and ".h." in name else weight
    body, norm = ("transformer", "ln_f") if is_gpt2 else ("model", "norm")
    weight = tensors.pop(f"{body}.head_mixer.weight").float()
    bias = tensors.pop(f"{body}.head_mixer.bias", None)
    with tempfile.TemporaryDirectory() as plain:
        (Path(plain) / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(tensors, f"{plain}/model.safetensors", {"format": "pt"})
        model = transformers.AutoModelForCausalLM.from_pretrained(
            plain, dtype=torch.float32, experts_implementation="eager"
        )
    model.get_submodule(f"{body}.{norm}").register_forward_hook(
        lambda _module, _inputs, normed: torch.nn.functional.linear(normed, weight, bias)
    )
    return model


def main() -> None:
    original, folder = map(Path, sys.argv[1:])
    tokens = json.loads((original / "expected.json").read_text())["tokens"]
    with torch.no_grad():
        logits = load(folder)(torch.tensor([tokens])).logits[0, :-1]
    scores = logits.log_softmax(1)[torch.arange(len(tokens) - 1), tokens[1:]]
    expected = {"tokens": tokens, "logprobs": [round(score, 6) for score in scores.tolist()]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
