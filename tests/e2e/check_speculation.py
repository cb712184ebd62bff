"""Checks on real models that speculation changes no token and no log-probability.

Usage: check_speculation.py MODEL DRAFT [FLAG...], where the flags are those of `bitsift serve`.
"""

import sys

from harness import Server
from varied_requests import replies, varied_requests


def main():
    model, draft, *flags = sys.argv[1:]
    flags += ["--context", 256]
    requests = varied_requests(200, max_tokens=16)
    with Server(model, *flags, "--speculate", "off") as server:
        expected, _, _ = replies(server, requests, at_once=16)
    for drafter in (["--speculate", "ngram"], ["--draft", draft]):
        # Left to itself, a full batch would have few drafts.
        for at_once, length in ((1, []), (16, ["--draft-tokens", 2])):
            with Server(model, *flags, *drafter, *length) as server:
                actual, drafts, accepted = replies(server, requests, at_once)
                preemptions = server.metric("bitsift_preemptions_total")
            same = sum(one == other for one, other in zip(actual, expected, strict=True))
            print(
                f"{' '.join(drafter)}, {at_once} at once: {same} of {len(requests)} replies are "
                f"the same, with {accepted} of {drafts} guesses accepted, and "
                f"{preemptions:.0f} preemptions",
                flush=True,
            )
            assert same == len(requests) and accepted > 0


if __name__ == "__main__":
    main()
