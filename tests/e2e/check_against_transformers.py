"""Compares the running program with `transformers` in float32, and with `tokenizers`.

Usage: check_against_transformers.py TEXT_FILE [MODEL...]

It checks SmolLM2, GPT-2, these models, and the seeded model of each family.

It needs torch, transformers and grpcio-tools, so it is not among the tests that CI runs.
"""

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
MOST_TOKENS = 2048


def check(name, model, text):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = tokenizers.Tokenizer.from_file(cached_file(model, "tokenizer.json"))
    ids = tokenizer.encode(text).ids
    window = ids[: min(MOST_TOKENS, oracle.config.get_text_config().max_position_embeddings)]
    with Server(model, "--kv-cache", "f32") as server:
        same_ids = list(server.stub.Tokenize(pb.TokenizeRequest(text=text)).ids) == ids
        scores = server.stub.Score(pb.ScoreRequest(tokens={"ids": window})).logprobs

    tokens = torch.tensor(window)
    with torch.no_grad():
        # A server leaves out the rows that pad the vocabulary.
        logprobs = oracle(tokens[None]).logits[0, :-1, : tokenizer.get_vocab_size()].log_softmax(-1)
    worst = (logprobs.gather(1, tokens[1:, None])[:, 0] - torch.tensor(scores)).abs().max().item()
    print(
        f"{name}: {len(ids)} ids {'equal' if same_ids else 'DIFFER'}; "
        f"{len(scores)} scores differ by at most {worst:.6f}"
    )
    return same_ids and worst <= TOLERANCE


def main():
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    results = [
        check(model, model, text) for model in (SMOL, "openai-community/gpt2", *sys.argv[2:])
    ]
    for fixture in sorted((FIXTURES / "models").iterdir()):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(fixture, folder, dirs_exist_ok=True)
            shutil.copytree(FIXTURES / "text/tiny", folder, dirs_exist_ok=True)
            results.append(check(f"seeded {fixture.name}", folder, text[:5000]))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
