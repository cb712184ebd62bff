"""Seeded requests that use every feature which speculation must leave alone."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

from harness import FIXTURES

PHRASES = (
    "The cat sat on the mat. ",
    "Repeat after me: one, two, three, four. ",
    "def add(a, b):\n    return a + b\n",
    "Paris is the capital of France, and Rome is the capital of Italy. ",
    '{"name": "Ada", "year": 1815} ',
    "Café crème, naïve façade. ",
)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "year": {"type": "integer"}},
    "required": ["name", "year"],
    "additionalProperties": False,
}
SAMPLING = (
    {"temperature": 0},
    {"temperature": 0},
    {"temperature": 0.3, "top_k": 5},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1, "min_p": 0.1},
)
PENALTIES = (
    {},
    {},
    {"repetition_penalty": 1.2},
    {"presence_penalty": 0.3, "frequency_penalty": 0.2},
)
SCORES = ({}, {"logprobs": True}, {"logprobs": True, "top_logprobs": 3})
STEERING = (
    {},
    {"ignore_eos": True},
    {"stop": ["e ", "\n\n"]},
    {"stop_token_ids": list(range(100, 130))},
    {"min_tokens": 5},
    {"allowed_token_ids": [70, 71, 72, 73]},
    {"logit_bias": {72: 12, 90: 11}},
    {"format": {"json_schema": json.dumps(SCHEMA)}},
    {"format": {"regex": r"(yes|no), because of the [a-z]{3,6}\."}},
    {"format": {"choices": {"texts": ["the first of them", "the second of them"]}}},
)


def with_text(family, tmp_path):
    folder = tmp_path / family.replace("/", "_")
    shutil.copytree(FIXTURES / family, folder)
    shutil.copytree(FIXTURES / "text/tiny", folder, dirs_exist_ok=True)
    return folder


def varied_requests(count, max_tokens, extras=({},)):
    """Every kind of steering is among each ten. Some prompts share their start."""
    dice = random.Random(0)
    requests = []
    for seed in range(count):
        phrases = dice.choices(PHRASES, k=dice.randint(1, 2))
        text = "".join(phrases) * 2
        fields = {
            "prompt": text[: dice.randint(1, min(len(text), 90))],
            "max_tokens": dice.randint(max_tokens // 2, max_tokens),
            "seed": seed,
        }
        for choices in (SAMPLING, PENALTIES, SCORES, extras):
            fields |= dice.choice(choices)
        requests.append(fields | STEERING[seed % len(STEERING)])
    return requests


def replies(server, requests, at_once):
    """All of each reply but its usage, and the totals of its drafts and of those accepted."""
    with ThreadPoolExecutor(at_once) as pool:
        whole = list(pool.map(lambda fields: server.generate(**fields), requests))
    drafts = sum(reply.usage.draft_tokens for reply in whole)
    accepted = sum(reply.usage.accepted_draft_tokens for reply in whole)
    for reply in whole:
        assert reply.usage.completion_tokens == len(reply.token_ids)
        reply.ClearField("usage")
    return whole, drafts, accepted
