"""Measures the CPU time that a server spends on two long chats, each of many choices, whose clients
leave before the first token.

Usage: abandoned_choices.py PROGRAM
"""

import argparse
import time

from http_against_grpc import TIMEOUT, connect, post, serve

CHATS = 2
WORDS = "The quick brown fox jumps over the lazy dog. "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--choices", type=int, default=128)
    parser.add_argument("--bytes", type=int, default=400_000, help="in each prompt")
    flags = parser.parse_args()
    messages = [{"role": "user", "content": WORDS * (flags.bytes // len(WORDS))}]
    with serve(flags.program, flags.bytes + 64, []) as server:
        start = server.cpu_seconds()
        clients = [connect(server.http_port) for _ in range(CHATS)]
        for client in clients:
            post(client, "chat/completions", {"messages": messages, "n": flags.choices})
        time.sleep(0.1)  # for the server to read them and start
        for client in clients:
            client.close()
        limit = time.monotonic() + TIMEOUT
        while server.metric("requests_total") < CHATS and time.monotonic() < limit:
            time.sleep(0.1)
        if server.metric('requests_total.*"CANCELLED"') != CHATS:
            raise SystemExit("the chats did not end as cancelled")
        print(f"{server.cpu_seconds() - start:.2f} s of CPU")


if __name__ == "__main__":
    main()
