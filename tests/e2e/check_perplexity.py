"""Compares `bitsift eval` with `transformers` in float32, for an original or an exported model.

Usage: check_perplexity.py MODEL TEXT_FILE TOLERANCE [WINDOWS]

It needs torch and transformers, and compressed-tensors for an export, so CI does not run it.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers

PROGRAM = os.environ.get("BITSIFT_PROGRAM", Path(__file__).resolve().parents[2] / "build/bitsift")


def main(model, text, tolerance, windows=None):
    limit = ["--windows", windows] if windows else []
    command = [PROGRAM, "eval", model, "--text", text, "--device", "cpu", "--json", *limit]
    ours = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    marked = tokenizer("a").input_ids
    prefix = marked[: marked.index(tokenizer("a", add_special_tokens=False).input_ids[0])]
    ids = tokenizer(Path(text).read_text()).input_ids[len(prefix) :]
    step = ours["context"] - len(prefix)
    starts = range(0, ours["windows"] * step, step)
    rows = [torch.tensor([prefix + ids[start : start + step]]) for start in starts]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        losses = [oracle(row, labels=row, use_cache=False).loss.item() for row in rows]
    theirs = math.exp(sum(losses) / len(losses))
    gap = ours["perplexity"] / theirs - 1
    print(f"{len(rows)} windows: {ours['perplexity']:.4f}, transformers {theirs:.4f} ({gap:+.4%})")
    return 0 if abs(gap) <= float(tolerance) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
