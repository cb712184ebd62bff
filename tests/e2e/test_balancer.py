"""Replicas behind HAProxy, with the configuration in docker/.

BALANCED_MODEL names a model to use in place of the tiny one.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess

import pytest
from harness import PROGRAM, TIMEOUT, Server, eventually, run
from test_deployment import DOCKER, packaged_program

HAPROXY_CONFIG = DOCKER / "haproxy.cfg"
DRAIN_DELAY = re.search(r"--drain-delay-seconds (\d+)", HAPROXY_CONFIG.read_text())[1]
CONCURRENCY = 8


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def reserve_port(stack):
    """A port that a server may listen on, and that no other socket is given while none does."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def launch(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
    stack.callback(process.kill)
    return process


def completed(replica):
    """How many replies it has finished since it started."""
    found = re.search(
        r'^bitsift_requests_total\{(?=.*"Generate")(?=.*"OK").* (\d+)$',
        replica.get("/metrics")[1],
        re.M,
    )
    return int(found[1]) if found else 0


def test_replicas_restart_in_turn_under_load_and_no_request_fails(tiny, stack):
    haproxy = packaged_program("haproxy", "haproxy")
    model = os.environ.get("BALANCED_MODEL", tiny)
    env = {"LISTEN": f"127.0.0.1:{reserve_port(stack)}"}
    for number in (1, 2):
        env[f"REPLICA_{number}"] = f"127.0.0.1:{reserve_port(stack)}"
        env[f"REPLICA_{number}_HTTP_PORT"] = str(reserve_port(stack))

    def start(number):
        grpc, http = env[f"REPLICA_{number}"], "127.0.0.1:" + env[f"REPLICA_{number}_HTTP_PORT"]
        flags = ["--threads", 1, "--drain-delay-seconds", DRAIN_DELAY]
        replica = Server(model, "--grpc", grpc, "--http", http, *flags)
        stack.callback(replica.process.kill)
        return replica

    replicas = {number: start(number) for number in (1, 2)}
    balancer = launch(stack, *haproxy, "-f", HAPROXY_CONFIG, env=os.environ | env)
    server = ["--server", env["LISTEN"]]
    eventually(lambda: balancer.poll() is not None or run("health", *server).returncode == 0)

    # It is interrupted once both have restarted, long before its duration.
    flags = ["--concurrency", CONCURRENCY, "--duration", TIMEOUT, "--warmup", 0, "--json"]
    lengths = ["--prompt-tokens", 8, "--new-tokens", 24]
    load = launch(stack, PROGRAM, "loadtest", *server, *flags, *lengths, stdout=subprocess.PIPE)

    def both_have_served():
        assert (balancer.poll(), load.poll()) == (None, None)
        return all(completed(replica) >= CONCURRENCY for replica in replicas.values())

    eventually(both_have_served)
    for number in (1, 2):
        replicas[number].process.terminate()
        assert replicas[number].wait() == 0
        replicas[number] = start(number)
        eventually(both_have_served)

    load.send_signal(signal.SIGINT)
    report = json.loads(load.communicate(timeout=TIMEOUT)[0])
    print(report)
    assert (report["failed"], report["rejected"]) == (0, 0)
    assert report["completed"] >= 2 * CONCURRENCY
