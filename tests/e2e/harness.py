"""Runs the real program, and talks to it with grpcio."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
# Taken out, since a server warns of a variable that stands for no flag.
PROGRAM = os.environ.pop("BITSIFT_PROGRAM", str(ROOT / "build/bitsift"))
# No test may fill the user's weight cache, or depend on it. Its own tests give it another folder.
os.environ["BITSIFT_WEIGHT_CACHE_MB"] = "0"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Only turns a hang into a failure.
TIMEOUT = 300

sys.path.append(str(ROOT / "proto"))
pb, services = grpc.protos_and_services("bitsift/v1/inference.proto")
admin_pb, admin_services = grpc.protos_and_services("bitsift/v1/admin.proto")


def run(*arguments, stdin=b"", env=None):
    result = subprocess.run(
        [PROGRAM, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=TIMEOUT,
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


def check(*command, **options):
    """What a command prints when it succeeds."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def eventually(condition):
    limit = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.01)


def failure(call, *arguments, **options):
    """The code and message with which a call fails."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as ending:
        return ending.code().name, ending.details()
    raise AssertionError("the call succeeded")


def bearer(key):
    return [("authorization", f"Bearer {key}")]


class Server:
    """`bitsift serve` on free ports of loopback, for the length of a `with` block."""

    def __init__(self, *arguments, env=None, launcher=()):
        ports = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        self.process = subprocess.Popen(
            [*launcher, PROGRAM, "serve", *ports, "--device", "cpu", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )
        self.lines = []
        self.reading = threading.Event()
        self.reading.set()
        self.reader = threading.Thread(target=self.read_log, daemon=True)
        self.reader.start()
        self.address = self.await_line(r'(?:listening on |"grpc":")([^"\s]+)')[1]
        self.url = (re.search(r"https?://\S+(?= has /livez)", self.log) or [None])[0]
        self.channel = self.connect(("grpc.max_receive_message_length", -1))
        self.stub = services.InferenceStub(self.channel)
        self.admin = admin_services.AdminStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.channel.close()
        if failure is None and self.process.returncode is None:
            self.process.terminate()
            assert self.wait() == 0, self.log[-5000:]
        self.process.kill()

    @property
    def log(self):
        return "".join(self.lines)

    def read_log(self):
        for line in self.process.stderr:
            self.lines.append(line)
            self.reading.wait()

    def connect(self, *options):
        return grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0), *options])

    def await_line(self, pattern):
        eventually(lambda: not self.reader.is_alive() or re.search(pattern, self.log))
        match = re.search(pattern, self.log)
        assert match, f"the server ended without printing {pattern!r}:\n{self.log}"
        return match

    def wait(self):
        self.process.wait(timeout=TIMEOUT)
        self.reading.set()
        self.reader.join()
        return self.process.returncode

    def http(self, method, path, body=None, headers=(), tls=None):
        """The response to an HTTP request, with its body as `text`."""
        scheme, address = self.url.split("://")
        if scheme == "https":
            connection = http.client.HTTPSConnection(address, timeout=TIMEOUT, context=tls)
        else:
            connection = http.client.HTTPConnection(address, timeout=TIMEOUT)
        with contextlib.closing(connection):
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def get(self, path, headers=(), tls=None):
        """The status and body of an HTTP request."""
        response = self.http("GET", path, headers=headers, tls=tls)
        return response.status, response.text

    def post(self, path, fields, **options):
        """The status and JSON of a request to the OpenAI API."""
        response = self.http("POST", f"/v1/{path}", json.dumps(fields), **options)
        return response.status, json.loads(response.text)

    def metric(self, name, headers=(), **labels):
        """The sum of the series that have these labels."""
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        series = re.findall(
            rf"^{name}(\{{.*\}})? (\S+)$", self.get("/metrics", headers)[1], re.MULTILINE
        )
        assert series, name
        return sum(float(value) for has, value in series if all(one in has for one in wanted))

    def stream(self, timeout=TIMEOUT, metadata=None, **fields):
        return self.stub.Generate(pb.GenerateRequest(**fields), timeout=timeout, metadata=metadata)

    def generate(self, **fields):
        return join(self.stream(**fields))


def join(pieces):
    """A whole reply as one message."""
    reply = pb.GenerateResponse()
    for piece in pieces:
        text, reasoning = reply.text + piece.text, reply.reasoning + piece.reasoning
        reply.MergeFrom(piece)
        reply.text, reply.reasoning = text, reasoning
    return reply
