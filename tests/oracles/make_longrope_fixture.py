"""Writes tests/fixtures/longrope.json: the Phi-3 fixture on both sides of its short context.

Every value is from a forward pass of `transformers` over the whole sequence, with no cache. Needs
torch and transformers.
"""

import json
from pathlib import Path

import torch
import transformers

FIXTURES = Path(__file__).parent.parent / "fixtures"
MODEL = FIXTURES / "models/phi3"
# The fixture's short context is 64 tokens.
SCORED_LENGTHS = (40, 64, 65)
PROMPT_TOKENS = 58
REPLY_TOKENS = 14


def logprobs_after(model: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    with torch.no_grad():
        logprobs: torch.Tensor = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return logprobs.log_softmax(-1)


def score(model: torch.nn.Module, tokens: list[int]) -> dict[str, list[int] | list[float]]:
    rows = logprobs_after(model, tokens)
    logprobs = [round(rows[i, token].item(), 6) for i, token in enumerate(tokens[1:])]
    return {"prompt": tokens, "logprobs": logprobs}


def continue_greedily(
    model: torch.nn.Module, prompt: list[int]
) -> dict[str, list[int] | list[float]]:
    reply: list[int] = []
    logprobs: list[float] = []
    for _ in range(REPLY_TOKENS):
        row = logprobs_after(model, prompt + reply)[-1]
        reply.append(int(row.argmax()))
        logprobs.append(round(row.max().item(), 6))
    return {"prompt": prompt, "reply": reply, "logprobs": logprobs}


if __name__ == "__main__":
    phi3 = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    text = json.loads((MODEL / "expected.json").read_text())["tokens"]
    cases = [score(phi3, text[:length]) for length in SCORED_LENGTHS]
    cases.append(continue_greedily(phi3, text[:PROMPT_TOKENS]))
    lines = ",\n".join(json.dumps(case) for case in cases)
    (FIXTURES / "longrope.json").write_text('{"cases": [\n' + lines + "\n]}\n")
