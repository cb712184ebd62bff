"""More connections than the server has descriptors."""

import asyncio
import contextlib
import json
import resource
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import PROGRAM, TIMEOUT, Server, eventually, join

FEW_FILES = ["prlimit", "--nofile=256"]


@pytest.fixture(autouse=True)
def descriptors_for_the_clients():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def http_address(server):
    return tuple(server.url.removeprefix("http://").split(":"))


@pytest.mark.parametrize("port", ["grpc", "http"])
def test_idle_connections_keep_no_probe_out_and_end_no_call(roomy, port):
    with Server(roomy, launcher=FEW_FILES) as server, contextlib.ExitStack() as stack:
        assert "lowers --max-streams to 114" in server.log
        # It has long been silent by the end, since its client does not read.
        stream = server.stream(tokens={"ids": [5]}, max_tokens=3000, ignore_eos=True, logprobs=True)
        first = next(stream)
        address = tuple(server.address.split(":")) if port == "grpc" else http_address(server)
        crowd = []
        for _ in range(400):
            crowd.append(stack.enter_context(socket.create_connection(address, TIMEOUT)))
            crowd[-1].sendall(b"P")  # of POST, or of HTTP/2's preface
        eventually(lambda: server.metric("bitsift_evicted_connections_total") >= 200)
        assert server.get("/livez")[0] == 200
        with server.connect(("grpc.use_local_subchannel_pool", 1)) as channel:
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), TIMEOUT)
        assert len(join([first, *stream]).token_ids) == 3000
        if port == "http":
            assert crowd[0].recv(100).startswith(b"HTTP/1.1 408")


def test_connections_that_trickle_keep_no_probe_out(tiny):
    with Server(tiny, launcher=FEW_FILES) as server, ThreadPoolExecutor(1) as pool:
        crowd = [socket.create_connection(http_address(server), TIMEOUT) for _ in range(220)]
        for client in crowd:
            client.sendall(b"GET /livez HTTP/1.1\r\nX: ")
        probe = pool.submit(server.get, "/livez")
        # The server would refuse these headers for their size only much later.
        for _ in range(2000):
            for client in crowd:
                with contextlib.suppress(OSError):
                    client.send(b"a")
            if wait([probe], timeout=0.003).done:
                break
        assert probe.done() and probe.result()[0] == 200
        for client in crowd:
            client.close()


@pytest.mark.parametrize("launcher", [[], FEW_FILES])
def test_every_request_of_a_burst_gets_a_status(tiny, launcher):
    body = json.dumps({"prompt": "Hello", "max_tokens": 20, "ignore_eos": True})
    request = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    async def ask(client):
        reader, writer = await asyncio.open_connection(sock=client)
        with contextlib.closing(writer):
            return (await reader.read())[9:12]

    async def read_all(clients):
        return Counter(await asyncio.gather(*map(ask, clients)))

    with Server(tiny, "--log-level", "error", launcher=launcher) as server:
        clients = []
        for _ in range(3000):
            clients.append(socket.create_connection(http_address(server), TIMEOUT))
            clients[-1].sendall(request)
        statuses = asyncio.run(read_all(clients))
    assert statuses[b"200"] > 0 and set(statuses) <= {b"200", b"429"}, statuses


def test_does_not_start_with_too_few_descriptors(tiny):
    command = ["prlimit", "--nofile=70", PROGRAM, "serve", tiny]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1 and "needs at least 128 (see ulimit -n)" in result.stderr
