"""Runs the real program, and talks to it with grpcio."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import grpc

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
PROGRAM = os.environ.get("BITSIFT_PROGRAM", str(ROOT / "build/bitsift"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Only turns a hang into a failure.
PATIENCE = 300

sys.path.append(str(ROOT / "proto"))
pb, services = grpc.protos_and_services("bitsift/v1/inference.proto")


def run(*arguments, stdin=b"", env=None):
    result = subprocess.run(
        [PROGRAM, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=PATIENCE,
    )
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode(errors="replace")
    return result


def output(*arguments, **options):
    """What a command prints when it succeeds."""
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report(*arguments):
    return json.loads(output(*arguments, "--json"))


def error(*arguments, status=1, **options):
    """What a command says when it fails."""
    result = run(*arguments, **options)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    return result.stderr


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


class Server:
    """`bitsift serve` on a free port of loopback, for the length of a `with` block."""

    def __init__(self, *arguments, env=None):
        self.process = subprocess.Popen(
            [PROGRAM, "serve", "--grpc", "127.0.0.1:0", "--device", "cpu", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )
        self.log = ""
        self.address = self.await_line(r"listening on (\S+)")[1]
        self.channel = self.connect(("grpc.max_receive_message_length", -1))
        self.stub = services.InferenceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.channel.close()
        if failure is None and self.process.returncode is None:
            self.process.terminate()
            assert self.wait() == 0, self.log
        self.process.kill()

    def connect(self, *options):
        return grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0), *options])

    def await_line(self, pattern):
        for line in self.process.stderr:
            self.log += line
            if match := re.search(pattern, line):
                return match
        raise AssertionError(f"the server ended without printing {pattern!r}:\n{self.log}")

    def wait(self):
        self.log += self.process.communicate(timeout=PATIENCE)[1]
        return self.process.returncode

    def stream(self, timeout=PATIENCE, **fields):
        return self.stub.Generate(pb.GenerateRequest(**fields), timeout=timeout)

    def generate(self, **fields):
        return join(self.stream(**fields))


def join(pieces):
    """A whole reply as one message."""
    reply = pb.GenerateResponse()
    for piece in pieces:
        text = reply.text + piece.text
        reply.MergeFrom(piece)
        reply.text = text
    return reply
