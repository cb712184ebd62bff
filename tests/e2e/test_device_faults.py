"""A GPU that fails, or is too small. The faults are ptxsim's."""

import os
import re

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import Server, admin_pb, error, failure, join

pytestmark = pytest.mark.skipif(
    "ptxsim" not in os.environ.get("LD_LIBRARY_PATH", ""), reason="it needs ptxsim"
)
SMALL = ["--device", "cuda", "--max-batch", 4, "--context", 256]
ENDLESS = {"prompt": "Hi", "ignore_eos": True}


def test_a_fault_ends_live_requests_and_then_the_process(tiny):
    with Server(tiny, *SMALL, env={"PTXSIM_FAIL_LAUNCH": "300"}) as server:
        stream = server.stream(**ENDLESS)
        assert next(stream).token_ids
        code, message = failure(join, stream)
        assert code == "UNAVAILABLE"
        assert re.search("the device failed: .*cudaErrorIllegalAddress", message)
        assert server.wait() == 1
        assert server.lines[-1] == f"bitsift: error: {message}\n"


def test_liveness_fails_with_the_device(tiny):
    with Server(tiny, *SMALL, env={"PTXSIM_FAIL_LAUNCH": "300"}) as server:
        request = health_pb2.HealthCheckRequest(service="liveness")
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(request)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        failure(server.generate, **ENDLESS)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.wait() == 1


def test_a_device_that_is_too_small_is_named_at_the_start(tiny):
    ports = ["--grpc", "127.0.0.1:0", "--http", "off"]
    message = error(
        "serve", tiny, *ports, *SMALL, "--kv-cache-mb", 64, env={"PTXSIM_MEMORY_MB": "48"}
    )
    assert re.search(r"needs \d+ MiB with its KV cache, and may use 100% of the 48 MiB", message)


def test_a_replacement_that_does_not_fit_the_device_leaves_the_old_model(tiny):
    flags = [*SMALL, "--admin-dir", tiny.parent, "--kv-cache-mb", 300]
    with Server(tiny, *flags, env={"PTXSIM_MEMORY_MB": "512"}) as server:
        before = server.generate(**ENDLESS, max_tokens=3)
        request = admin_pb.LoadModelRequest(path="tiny")
        assert failure(server.admin.LoadModel, request)[0] == "RESOURCE_EXHAUSTED"
        assert server.generate(**ENDLESS, max_tokens=3) == before
        request.kv_cache_mb = 1
        assert server.admin.LoadModel(request).replaced
        assert server.generate(**ENDLESS, max_tokens=3) == before
