"""Compares the running program with `transformers` in float32, and with `tokenizers`.

Unless models are named, it checks SmolLM2, GPT-2 and the seeded model of each family.

It needs torch, transformers and grpcio-tools, so it is not among the tests that CI runs.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from harness import FIXTURES, SMOL, Server, pb
from transformers.utils import cached_file

TOLERANCE = 0.002


def check(name, model, text, most_tokens):
    config = transformers.AutoConfig.from_pretrained(model)
    tokenizer = tokenizers.Tokenizer.from_file(cached_file(model, "tokenizer.json"))
    ids = tokenizer.encode(text).ids
    window = ids[: min(most_tokens, config.get_text_config().max_position_embeddings)]
    with Server(model, "--kv-cache", "f32") as server:
        same_ids = list(server.stub.Tokenize(pb.TokenizeRequest(text=text)).ids) == ids
        scores = server.stub.Score(pb.ScoreRequest(tokens={"ids": window})).logprobs

    sees_images = hasattr(config, "text_config")
    auto = (
        transformers.AutoModelForImageTextToText
        if sees_images
        else transformers.AutoModelForCausalLM
    )
    oracle = auto.from_pretrained(model, dtype=torch.float32)
    tokens = torch.tensor(window)
    with torch.no_grad():
        # A server leaves out the rows that pad the vocabulary.
        logits = oracle(input_ids=tokens[None]).logits[0, :-1, : tokenizer.get_vocab_size()]
        logprobs = logits.log_softmax(-1)
    worst = (logprobs.gather(1, tokens[1:, None])[:, 0] - torch.tensor(scores)).abs().max().item()
    print(
        f"{name}: {len(ids)} ids {'equal' if same_ids else 'DIFFER'}; "
        f"{len(scores)} scores differ by at most {worst:.6f}"
    )
    return same_ids and worst <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tokens", type=int, default=2048, help="to score (default: 2048)")
    flags = parser.parse_args()
    text = flags.text.read_text(encoding="utf-8")
    models = flags.models or (SMOL, "openai-community/gpt2")
    results = [check(model, model, text, flags.tokens) for model in models]
    for fixture in [] if flags.models else sorted((FIXTURES / "models").iterdir()):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(fixture, folder, dirs_exist_ok=True)
            shutil.copytree(FIXTURES / "text/tiny", folder, dirs_exist_ok=True)
            results.append(check(f"seeded {fixture.name}", folder, text[:5000], flags.tokens))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
