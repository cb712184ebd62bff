"""Measures a real model under load with `bitsift loadtest`, and fails if a target is missed.

It takes about two minutes, on a machine that is otherwise idle:

    .venv/bin/python tests/e2e/check_load.py
"""

import json
import signal
import subprocess
import sys
import time

from harness import PROGRAM, SMOL, TIMEOUT, Server, run

SHORT = ["--prompt-tokens", 32, "--new-tokens", 16]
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
        runs = [load(server, *SHORT, "--concurrency", n, "--duration", 10) for n in (16, 48, 96)]
        peak = max(runs, key=lambda result: result["tokens_per_s"])
        result = load(server, *SHORT, "--rate", round(3 * peak["requests_per_s"]), "--duration", 20)
    yield "the queue fills", result["rejected"] > 0
    yield f"{result['failed']} requests fail under overload", result["failed"] == 0
    refusal = result["refusal_ms"]
    met = result["rejected"] > 0 and refusal["max"] <= SLOWEST_REFUSAL_MS
    yield "refusals take {p50} ms at p50, {p99} at p99 and {max} at most".format(**refusal), met
    share = result["tokens_per_s"] / peak["tokens_per_s"]
    yield f"throughput under overload is {share:.1%} of its peak", share >= LEAST_SHARE_OF_PEAK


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
