"""With --deterministic, speculation changes no bit on a GPU. GPU_REQUESTS sets how many to try."""

import os

import pytest
from harness import Server
from varied_requests import replies, varied_requests, with_text

pytestmark = pytest.mark.skipif(
    "ptxsim" not in os.environ.get("LD_LIBRARY_PATH", ""), reason="it needs ptxsim"
)
REQUESTS = int(os.environ.get("GPU_REQUESTS", "10"))
FLAGS = ["--device", "cuda", "--deterministic", "--max-batch", 3, "--context", 128]


@pytest.mark.parametrize("family", ["models/gemma3_text", "mtp/qwen3_5"])
def test_replies_are_the_same_with_drafts(family, tmp_path):
    model = with_text(family, tmp_path)
    requests = varied_requests(REQUESTS, max_tokens=10)
    with Server(model, *FLAGS, "--speculate", "off") as server:
        expected, _, _ = replies(server, requests, at_once=3)
    drafter = [] if family.startswith("mtp") else ["--draft", model]
    half = REQUESTS // 2
    with Server(model, *FLAGS, *drafter, "--draft-tokens", 3) as server:
        for part, at_once in ((slice(half), 1), (slice(half, None), 3)):
            actual, drafts, accepted = replies(server, requests[part], at_once)
            assert actual == expected[part]
        assert 0 < accepted < drafts
