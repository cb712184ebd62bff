"""Writes tests/fixtures/mtp: tiny seeded models with MTP heads, and the heads' scores.

The scores are those of the `MtpModel` of `transformers`, which finds each head's tensors under
their published names. llama.cpp's converter writes the GGUF files.

Usage: make_mtp_fixtures.py LLAMA_CPP_SOURCE [NAME...]
Needs torch and transformers.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import make_gguf_family_fixtures as families
import make_model_fixtures as models
import torch
import transformers
from make_fp8_fixtures import convert as to_fp8
from model_settings import FULL, VOCABULARY
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "mtp"
SCORED_TOKENS = 56
FP8_BLOCK = (32, 32)

Tensors = dict[str, torch.Tensor]


@dataclass
class Fixture:
    model: families.Fixture
    gguf: bool = False
    # DeepSeek and GLM store an embedding and an LM head for the head: "copied" or "different".
    ends: str = ""
    fp8: bool = False  # the matrices of the head's layer
    # Seeded heads guess no better than chance. This one learns from its model's greedy replies.
    trained: bool = False


def folder_of(base: str, **settings: Any) -> families.Fixture:
    return families.Fixture(base, {"vocab_size": VOCABULARY} | settings)


def gguf_of(name: str, **settings: Any) -> families.Fixture:
    model = families.FIXTURES[name]
    return replace(model, settings=model.settings | settings, recipe="", draft_tensors=())


TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL]}
UNTIED = {"tie_word_embeddings": False}
FIXTURES = {
    "qwen3_5": Fixture(folder_of("qwen3_5", **TWO_LAYERS), trained=True),
    "qwen3_5_moe_text": Fixture(folder_of("qwen3_5_moe_text", **TWO_LAYERS, **UNTIED)),
    "qwen3_next": Fixture(folder_of("qwen3_next", **TWO_LAYERS, mlp_only_layers=[])),
    "glm4_moe": Fixture(folder_of("glm4_moe"), ends="different"),
    "glm4_moe_lite": Fixture(folder_of("glm4_moe_lite")),
    "deepseek_v3_fp8": Fixture(folder_of("deepseek_v3", **UNTIED), ends="copied", fp8=True),
    "gguf_qwen35": Fixture(gguf_of("qwen35", **TWO_LAYERS), gguf=True),
    "gguf_qwen35moe": Fixture(gguf_of("qwen35moe", **TWO_LAYERS), gguf=True),
    "gguf_glm4moe": Fixture(gguf_of("glm4moe"), gguf=True, ends="different"),
    "gguf_glm_flash": Fixture(gguf_of("glm_flash"), gguf=True, ends="copied"),
}


def seeded_head(fixture: Fixture, tensors: Tensors, text: Any) -> Tensors:
    """Its layer has the tensors of the model's last one, with other values."""
    layers, width = text.num_hidden_layers, text.hidden_size
    is_qwen = fixture.model.base.startswith("qwen")
    prefix = "mtp." if is_qwen else f"model.layers.{layers}."
    shapes = {
        ("layers.0." if is_qwen else "") + name.partition(f".layers.{layers - 1}.")[2]: tensor.shape
        for name, tensor in tensors.items()
        if f".layers.{layers - 1}." in name
    }
    qwen_names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    projection, *norms = (
        qwen_names if is_qwen else ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    )
    shapes[f"{projection}.weight"] = torch.Size([width, 2 * width])
    shapes |= {f"{norm}.weight": torch.Size([width]) for norm in norms}
    head = {name: torch.empty(shape) for name, shape in shapes.items()}
    for name, tensor in head.items():
        tensor.normal_(*models.distribution(text.model_type, name, tensor))
    if fixture.ends:
        for name, own in ("model.embed_tokens", "embed_tokens"), ("lm_head", "shared_head.head"):
            copy = tensors.get(f"{name}.weight", tensors["model.embed_tokens.weight"]).clone()
            head[f"{own}.weight"] = copy if fixture.ends == "copied" else copy.normal_(0, 0.2)
    return {prefix + name: tensor.half().float() for name, tensor in head.items()}


def round_to_fp8(head: Tensors) -> Tensors:
    """Returns the tensors to store, and leaves their decoded values in `head`."""
    stored = {}
    for name, weight in head.items():
        if name.endswith("_proj.weight") and not name.endswith("eh_proj.weight"):
            stored[name], stored[f"{name}_scale_inv"], head[name] = to_fp8(weight, FP8_BLOCK)
    return {name: tensor.contiguous() for name, tensor in stored.items()}


def load(folder: Path, tensors: Tensors, head: Tensors) -> tuple[Any, Any]:
    """Saves a model with its head, and returns both as `transformers` loads them."""
    both = {name: tensor.contiguous() for name, tensor in (tensors | head).items()}
    save_file(both, folder / "model.safetensors", metadata={"format": "pt"})
    model = models.auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    # `transformers` knows where heads are only in the published sizes of DeepSeek and GLM.
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types, text.mtp_mlp_layer_types = 1, [FULL], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [
        r"^mtp\.",
        rf"model\.layers\.{text.num_hidden_layers}\.",
    ]
    mtp = MtpModel.from_pretrained(model).eval()
    # It always borrows these two. llama.cpp takes the head's own, if it has them.
    for name, tensor in head.items():
        if name.endswith("embed_tokens.weight"):
            mtp.embed_tokens = torch.nn.Embedding.from_pretrained(tensor)
        if name.endswith("shared_head.head.weight"):
            mtp.shared_head = torch.nn.Linear(1, 1, bias=False)
            mtp.shared_head.weight = torch.nn.Parameter(tensor)
    return model, mtp


def hidden_states(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """What `generate` gives the head."""
    with torch.no_grad():
        return model(input_ids=tokens, output_hidden_states=True).hidden_states[-1]


def run_head(mtp: Any, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """As `generate` does, joins each state with the next token, at that token's position."""
    end = states.shape[1] + 1
    positions = torch.arange(1, end).expand(len(tokens), -1)
    if "mrope_section" in mtp.config.rope_parameters or "3_5" in mtp.config.model_type:
        positions = positions.expand(4, -1, -1)
    return mtp.forward_layer(0, states, positions, None, input_ids=tokens[:, 1:end])


def train(model: Any, mtp: Any, head: Tensors) -> None:
    """Trains `mtp`, and puts the results in `head`."""
    own = {
        name: next(each for each in mtp.layers.parameters() if torch.equal(each, tensor))
        for name, tensor in head.items()
    }
    prompts = torch.randint(VOCABULARY, (1024, 8))
    texts = model.generate(prompts, max_new_tokens=24, do_sample=False)
    states = hidden_states(model, texts)
    model.requires_grad_(False)
    with torch.no_grad():
        wanted = model.lm_head(states[:, 1:]).mul(3).softmax(-1)
    optimizer = torch.optim.AdamW(own.values(), lr=0.01, weight_decay=0.1)
    steps = 1500
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        batch = torch.randint(len(texts), (16,))
        logits = mtp.shared_head(run_head(mtp, texts[batch], states[batch, :-1]))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, wanted[batch].mT).backward()
        optimizer.step()
        schedule.step()
    head |= {name: parameter.detach().half().float() for name, parameter in own.items()}


def score(model: Any, mtp: Any, tokens: torch.Tensor) -> dict[str, Any]:
    """Entry i of the guesses scores token i + 2, or i + 3, from the model's state at token i."""

    def logprobs(logits: torch.Tensor, first_token: int) -> list[float]:
        wanted = tokens[0, first_token:, None]
        return [round(x, 6) for x in logits.log_softmax(-1).gather(1, wanted)[:, 0].tolist()]

    states = hidden_states(model, tokens)
    first = run_head(mtp, tokens, states[:, :-2])
    second = [
        run_head(mtp, tokens, torch.cat([states[:, : i + 1], first[:, i : i + 1]], 1))[0, -1]
        for i in range(SCORED_TOKENS - 3)
    ]
    return {
        "tokens": tokens[0].tolist(),
        "logprobs": logprobs(model(input_ids=tokens).logits[0, :-1], 1),
        "first_guesses": logprobs(mtp.shared_head(first[0]), 2),
        "second_guesses": logprobs(mtp.shared_head(torch.stack(second)), 3),
    }


def write_fixture(name: str, original: Path) -> None:
    torch.manual_seed(sum(name.encode()))
    fixture, folder = FIXTURES[name], FOLDER / name
    families.write_original(original, fixture.model)
    tensors = load_file(original / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}  # The file will change.
    text = transformers.AutoConfig.from_pretrained(original).get_text_config()
    head = seeded_head(fixture, tensors, text)
    quantized = round_to_fp8(head) if fixture.fp8 else {}
    if fixture.trained:
        train(*load(original, tensors, head), head)
    tokens = torch.randint(text.vocab_size, (1, SCORED_TOKENS))
    with torch.no_grad():
        expected = score(*load(original, tensors, head), tokens)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
    if fixture.gguf:
        families.convert(original, fixture.model, "f16", folder / "model.gguf")
        return
    stored = {key: tensor.half() for key, tensor in (tensors | head).items()} | quantized
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((original / "config.json").read_text())
    if fixture.fp8:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": FP8_BLOCK}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    source, *names = sys.argv[1:]
    sys.path.insert(0, source)
    for name in names or FIXTURES:
        with tempfile.TemporaryDirectory() as temporary:
            write_fixture(name, Path(temporary) / "original")


if __name__ == "__main__":
    main()
