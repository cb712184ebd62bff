"""Serves a real model as int4 on the GPU, and compares it with the reference back end.

It takes minutes under ptxsim, whose counts then also show which kernels ran:

    PTXSIM_ARCH=80 ../shared/ptxsim/run .venv/bin/python tests/e2e/check_gpu.py
"""

import json
import re
import statistics
import tempfile
from pathlib import Path

from harness import SMOL, Server, pb, user

MOST_DIFFERENCE = 0.04  # for any one token

SHORT_TEXT = "The ferry leaves at nine, but in winter the crossing is often cancelled by fog."
LONG_TEXT = (
    "A lighthouse keeper had to trim the wicks, wind the clockwork and record the weather every "
    "few hours, whatever the season. Supplies came by boat once a month, and when storms kept the "
    "boat away the family lived on salted fish and the potatoes that they grew behind the wall. "
    "Electric lamps and automatic timers made the job unnecessary during the twentieth century, "
    "and most of the cottages have since been sold, or opened to visitors as small museums."
)
TEXTS = {"sentence": SHORT_TEXT, "paragraph": LONG_TEXT, "page": " ".join([LONG_TEXT] * 3)}


def ask(device, env=None):
    """The server's log, a reply, and the log-probabilities of each kind of batch."""
    flags = ["--device", device, "--quantize", "int4", "--context", 512, "--max-batch", 2]
    # The built-in choices, so that every run takes the same kernels.
    with Server(SMOL, *flags, "--cuda-tune-seconds", 0, env=env) as server:
        question = user("Name the capital of France in one short sentence.")
        reply = server.generate(chat=question, temperature=0, max_tokens=8, logprobs=True)
        logprobs = {"reply": reply.logprobs}
        for name, text in TEXTS.items():
            logprobs[name] = server.stub.Score(pb.ScoreRequest(prompt=text)).logprobs
    return server.log, reply, logprobs


def check_paths(profile, log):
    kernels = [json.loads(line) for line in profile.read_text().splitlines()]
    # A slice is finished once cuBLASLt has multiplied it.
    larger = ["HopperGemm"] if "sm_90" in log else ["TiledGemm", "CublasEpilogue"]
    for name in ["SmallBatchGemm", "DecodeAttention", *larger]:
        launches = sum(kernel["launches"] for kernel in kernels if name in kernel["kernel"])
        print(f"{launches} launches of {name}")
        assert launches > 0


def main():
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "counts"
        log, reply, actual = ask("cuda", {"PTXSIM_PROFILE": str(profile)})
        print(re.search(r".*cuda:0.*", log)[0])
        print(re.search(r".*passed its self-check.*", log)[0])
        assert "without cuBLASLt" not in log
        assert "turned off" not in log
        if "ptxsim" in log:
            check_paths(profile, log)
    print(f"reply: {reply.text!r}")
    assert "Paris" in reply.text

    _, expected_reply, expected = ask("reference")
    assert reply.token_ids == expected_reply.token_ids, expected_reply.text
    for name, values in actual.items():
        differences = [abs(a - b) for a, b in zip(values, expected[name], strict=True)]
        mean = statistics.mean(differences)
        print(
            f"{name}: {len(values)} log-probabilities differ from the reference's "
            f"by {mean:.5f} on average, and {max(differences):.5f} at most"
        )
        assert max(differences) < MOST_DIFFERENCE


if __name__ == "__main__":
    main()
