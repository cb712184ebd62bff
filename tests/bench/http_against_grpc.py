"""Compares the tokens a second of many streams through HTTP and through gRPC, in turns.

The model is a tiny fixture, so that the APIs' own work shows. Client libraries would cost more than
the server does, so the client writes requests on plain sockets, and looks only for each reply's
end. The server's own counters confirm that every reply came whole.
Usage: http_against_grpc.py PROGRAM [options] [flags of `bitsift serve`]
"""

import argparse
import json
import os
import re
import select
import shutil
import socket
import statistics
import struct
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
PROMPT = "Once upon a time"
# Reading this seldom takes many messages in one system call, and leaves the cores to the server.
READ_INTERVAL = 0.002
TIMEOUT = 120
# HTTP/2's frame types and flags, from RFC 9113.
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SIZE = 4


@dataclass
class Server:
    pid: int
    http_port: int
    grpc_port: int

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def metric(self, pattern: str) -> int:
        """The sum of the series that start so."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.http_port}/metrics") as response:
            values = re.findall(rf"^bitsift_{pattern}.* (\S+)$", response.read().decode(), re.M)
        return sum(int(float(value)) for value in values)

    def counts(self) -> tuple[int, int]:
        """The tokens that it has generated, and the calls that have ended well."""
        return self.metric("generated_tokens_total"), self.metric('requests_total.*"OK"')


@contextmanager
def serve(program: str, context: int, flags: list[str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        model, log = Path(scratch, "tiny"), Path(scratch, "log")
        for part in ("models/llama", "text/tiny"):
            shutil.copytree(FIXTURES / part, model, dirs_exist_ok=True)
        config = json.loads((model / "config.json").read_text())
        config["max_position_embeddings"] = context
        (model / "config.json").write_text(json.dumps(config))
        command = [program, "serve", str(model), "--device", "cpu", "--threads", "1"]
        command += ["--speculate", "off"]
        command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", *flags]
        with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
            try:
                pattern = r"http://\S+:(\d+) has /livez.*listening on \S+:(\d+)\n"
                while not (ports := re.search(pattern, log.read_text(), re.S)):
                    if process.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.05)
                yield Server(process.pid, int(ports[1]), int(ports[2]))
            finally:
                process.terminate()


def connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def post(connection: socket.socket, path: str, fields: Mapping[str, object]) -> None:
    body = json.dumps(fields)
    head = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())


def receive(connection: socket.socket) -> bytes:
    if data := connection.recv(1 << 18):
        return data
    raise SystemExit("the server closed a connection")


def through_http(connections: list[socket.socket], tokens: int) -> None:
    with select.epoll() as poller:
        waiting: dict[int, tuple[socket.socket, bytes]] = {}
        for seed, connection in enumerate(connections):
            fields = {"prompt": PROMPT, "max_tokens": tokens, "seed": seed, "ignore_eos": True}
            post(connection, "completions", fields | {"stream": True})
            poller.register(connection, select.EPOLLIN)
            waiting[connection.fileno()] = connection, b""
        while waiting:
            time.sleep(READ_INTERVAL)
            if not (events := poller.poll(TIMEOUT)):
                raise SystemExit("a reply through HTTP did not end")
            for descriptor, _ in events:
                connection, tail = waiting.pop(descriptor)
                tail = (tail + receive(connection))[-32:]
                if b"data: [DONE]\n\n" not in tail:
                    waiting[descriptor] = connection, tail


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def generate_call(stream: int, tokens: int, seed: int) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/bitsift.v1.Inference/Generate",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    # HPACK's literals without indexing, and then the fields prompt, max_tokens, seed, ignore_eos.
    block = "".join(f"\0{len(name):c}{name}{len(text):c}{text}" for name, text in headers.items())
    message = varint(2 << 3 | 2) + varint(len(PROMPT)) + PROMPT.encode()
    for field, value in ((5, tokens), (13, seed), (16, 1)):
        message += varint(field << 3) + varint(value)
    return frame(HEADERS, END_HEADERS, stream, block.encode()) + frame(
        DATA, END_STREAM, stream, struct.pack(">BI", 0, len(message)) + message
    )


def through_grpc(connection: socket.socket, streams: int, tokens: int) -> None:
    connection.sendall(
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, 1 << 30))
        + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))
        + b"".join(generate_call(2 * seed + 1, tokens, seed) for seed in range(streams))
    )
    unread = b""
    while streams > 0:
        time.sleep(READ_INTERVAL)
        unread += receive(connection)
        start = 0
        while start + 9 <= len(unread):
            end = start + 9 + int.from_bytes(unread[start : start + 3])
            if end > len(unread):
                break
            kind, flags = unread[start + 3 : start + 5]
            if kind == HEADERS and flags & END_STREAM:
                streams -= 1
            elif kind in (SETTINGS, PING) and not flags & ACK:
                echo = unread[start + 9 : end] if kind == PING else b""
                connection.sendall(frame(kind, ACK, 0, echo))
            elif kind in (RST_STREAM, GOAWAY):
                raise SystemExit("the server reset a call through gRPC")
            start = end
        unread = unread[start:]


@dataclass
class Turn:
    seconds: float
    server_cpu: float
    client_cpu: float


def take_turn(server: Server, api: str, streams: int, tokens: int) -> Turn:
    """HTTP/1.1 has a connection for each stream, and gRPC one for all. Connecting is not timed."""
    ports = [server.http_port] * streams if api == "HTTP" else [server.grpc_port]
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(port)) for port in ports]
        tokens_before, calls_before = server.counts()
        server_cpu, client_cpu = server.cpu_seconds(), time.process_time()
        start = time.perf_counter()
        if api == "HTTP":
            through_http(connections, tokens)
        else:
            through_grpc(connections[0], streams, tokens)
        turn = Turn(
            time.perf_counter() - start,
            server.cpu_seconds() - server_cpu,
            time.process_time() - client_cpu,
        )
    if server.counts() != (tokens_before + streams * tokens, calls_before + streams):
        raise SystemExit(f"some replies through {api} failed or were short")
    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--rounds", type=int, default=40)
    flags, serve_flags = parser.parse_known_args()
    turns: dict[str, list[Turn]] = {"gRPC": [], "HTTP": []}
    with serve(flags.program, len(PROMPT) + flags.tokens, serve_flags) as server:
        for api in turns:
            take_turn(server, api, flags.streams, flags.tokens)  # to warm up
        for number in range(flags.rounds):
            for api in sorted(turns, reverse=number % 2 == 1):
                turns[api].append(take_turn(server, api, flags.streams, flags.tokens))
    tokens = flags.streams * flags.tokens
    for api, own in turns.items():
        rate = tokens / statistics.median(turn.seconds for turn in own)
        server_us = 1e6 * statistics.mean(turn.server_cpu for turn in own) / tokens
        client_us = 1e6 * statistics.mean(turn.client_cpu for turn in own) / tokens
        print(
            f"{api}: {rate:.0f} tokens/s; CPU for each token: {server_us:.1f} us in the server, "
            f"{client_us:.1f} us in the client"
        )
    pairs = zip(turns["gRPC"], turns["HTTP"], strict=True)
    low, median, high = statistics.quantiles(grpc.seconds / http.seconds for grpc, http in pairs)
    print(f"HTTP keeps {median:.1%} of gRPC's tokens a second (quartiles {low:.1%} and {high:.1%})")


if __name__ == "__main__":
    main()
