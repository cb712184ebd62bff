"""Measures a real model under load with `bitsift loadtest`, and fails if a target is missed.

It takes about three minutes, on a machine that is otherwise idle:

    .venv/bin/python tests/e2e/check_load.py
"""

import json
import signal
import statistics
import subprocess
import sys
import time

from harness import PROGRAM, SMOL, TIMEOUT, Server, run

SHORT = ["--prompt-tokens", 32, "--new-tokens", 16]
ROUNDS = 5
LEAST_SHARE_OF_PEAK = 0.9
SLOWEST_REFUSAL_MS = 100
LONGEST_PAUSE_MS = 250


def serve(*flags):
    print("\nserve", *flags)
    return Server(SMOL, "--quantize", "int4", "--speculate", "off", *flags)


def load(server, *flags):
    finished = run("loadtest", "--server", server.address, "--json", *flags)
    assert finished.stdout, finished.stderr
    result = json.loads(finished.stdout)
    print("  loadtest", *flags)
    print(
        "    {completed} completed, {rejected} rejected, {failed} failed, {peak_open} open; "
        "{requests_per_s:.1f} requests/s, {tokens_per_s:.0f} tokens/s; "
        "p99 first token {ttft_ms[p99]} ms, inter-token {itl_ms[p99]} ms".format(**result)
    )
    return result


def check_many_streams():
    for batch in (64, 256):
        with serve("--max-batch", batch) as server:
            result = load(server, *SHORT, "--concurrency", 256, "--requests", 512)
        met = (result["completed"], result["peak_open"]) == (512, 256)
        yield f"at 256 streams and a batch of {batch}, {result['completed']} of 512 complete", met


def check_overload():
    with serve("--max-queue", 32) as server:
        # The last is all that the batch and the queue hold.
        runs = {n: load(server, *SHORT, "--concurrency", n, "--duration", 5) for n in (16, 48, 96)}
        best = max(runs, key=lambda n: runs[n]["tokens_per_s"])
        shares, overloads = [], []
        for _ in range(ROUNDS):
            peak = load(server, *SHORT, "--concurrency", best, "--duration", 6)
            rate = round(3 * peak["requests_per_s"])
            overloads.append(load(server, *SHORT, "--rate", rate, "--duration", 6))
            shares.append(overloads[-1]["tokens_per_s"] / peak["tokens_per_s"])
    rejected, failed = (sum(run[count] for run in overloads) for count in ("rejected", "failed"))
    yield f"under overload {rejected} requests are refused", rejected > 0
    yield f"{failed} end in any other way than a reply or a refusal", failed == 0
    slowest = max(run["refusal_ms"]["max"] or 0 for run in overloads)
    yield f"refusals take {slowest} ms at most", 0 < slowest <= SLOWEST_REFUSAL_MS
    share = statistics.median(shares)
    spread = f"{min(shares):.0%} to {max(shares):.0%}"
    yield (
        f"throughput under overload is {share:.1%} of its peak ({spread})",
        share >= LEAST_SHARE_OF_PEAK,
    )


def longest_pause(server):
    head_start = 0.5
    once = ["--requests", "1", "--warmup", "0"]
    command = [PROGRAM, "loadtest", "--server", server.address, "--json", *once]
    command += ["--prompt-tokens", "16", "--new-tokens", "4000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        time.sleep(head_start)
        reader = load(server, *once, "--prompt-tokens", 1900, "--new-tokens", 1)
        time.sleep(head_start)
        process.send_signal(signal.SIGINT)
        stream = json.loads(process.communicate(timeout=TIMEOUT)[0])
    assert (reader["prompt_tokens"], reader["cached_tokens"]) == (1900, 0), reader
    # The stream ran from before the long prompt until after it.
    assert stream["ttft_ms"]["max"] < head_start * 1000 and stream["cancelled"] == 1, stream
    print(f"    the other stream paused for at most {stream['itl_ms']['max']} ms")
    return stream["itl_ms"]["max"]


def check_pause():
    with serve("--context", 4096) as server:
        pause = max(longest_pause(server) for _ in range(3))
    yield f"beside a prompt of 1,900 tokens a stream pauses {pause} ms", pause <= LONGEST_PAUSE_MS


def main():
    verdicts = [*check_many_streams(), *check_overload(), *check_pause()]
    print()
    for claim, met in verdicts:
        print("met:   " if met else "MISSED:", claim)
    sys.exit(0 if all(met for _, met in verdicts) else 1)


if __name__ == "__main__":
    main()
