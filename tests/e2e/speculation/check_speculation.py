"""On real models, speculation changes no token and no log-probability. Run it with `pytest -s`."""

import pytest
from harness import SMOL, Server
from varied_requests import replies, varied_requests

MODEL = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "--quantize", "int8", "--context", 128]
MODEL += ["--kv-cache-mb", 80]
REQUESTS = varied_requests(200, max_tokens=24)


@pytest.fixture(scope="module")
def expected():
    with Server(*MODEL, "--speculate", "off") as server:
        return replies(server, REQUESTS, at_once=16)[0]


@pytest.mark.parametrize("drafter", [["--speculate", "ngram"], ["--draft", SMOL]], ids=" ".join)
# Left to itself, a full batch would have few drafts.
@pytest.mark.parametrize(("at_once", "length"), [(1, []), (16, ["--draft-tokens", 2])])
def test_replies_are_the_same(expected, drafter, at_once, length):
    with Server(*MODEL, *drafter, *length) as server:
        actual, drafts, accepted = replies(server, REQUESTS, at_once)
        preemptions = server.metric("bitsift_preemptions_total")
    print(f"\n{accepted} of {drafts} guesses were accepted, with {preemptions:.0f} preemptions")
    assert actual == expected
    assert accepted > 0
