"""Compressed gRPC requests, which the server inflates itself."""

import contextlib
import re
import threading
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from harness import TIMEOUT, Server, bearer, failure, pb
from tritonclient.grpc import service_pb2, service_pb2_grpc

GZIP = grpc.Compression.Gzip


def peak_kilobytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def infer_request(text, name=""):
    request = service_pb2.ModelInferRequest(model_name="tiny", id=name)
    tensor = request.inputs.add(name="text_input", datatype="BYTES", shape=[1])
    tensor.contents.bytes_contents.append(text.encode())
    return request


def stream_infer(server, *requests, **options):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
    return list(stub.ModelStreamInfer(iter(requests), TIMEOUT, **options))


def reflect(server, host):
    stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
    request = reflection_pb2.ServerReflectionRequest(host=host, list_services="")
    return next(stub.ServerReflectionInfo(iter([request]), TIMEOUT, compression=GZIP))


def check_health(server, service):
    request = health_pb2.HealthCheckRequest(service=service)
    return health_pb2_grpc.HealthStub(server.channel).Check(request, TIMEOUT, compression=GZIP)


@pytest.mark.parametrize("compression", [GZIP, grpc.Compression.Deflate])
def test_a_compressed_request_gets_the_same_answer(tiny, compression):
    with Server(tiny, "--api-key", "a") as server:
        for repeats in (20, 100_000):
            request = pb.TokenizeRequest(text=" ".join(map(str, [*range(10)] * repeats)))
            plain = server.stub.Tokenize(request, metadata=bearer("a"))
            assert (
                server.stub.Tokenize(request, metadata=bearer("a"), compression=compression)
                == plain
            )
        request = infer_request("a " * 100, "one")
        plain = stream_infer(server, request, metadata=bearer("a"))
        assert plain[0].infer_response.raw_output_contents
        assert stream_infer(server, request, metadata=bearer("a"), compression=compression) == plain
        assert reflect(server, "a" * 1000).valid_host == "a" * 1000
        assert failure(check_health, server, "a" * 1000)[0] == "NOT_FOUND"


def test_no_request_is_inflated_beyond_its_limit(tiny):
    huge = "a" * (200 << 20)
    with Server(tiny) as server:
        before = peak_kilobytes(server)
        code, message = failure(
            server.stub.Tokenize, pb.TokenizeRequest(text=huge), compression=GZIP
        )
        assert code == "RESOURCE_EXHAUSTED" and "limit of 65536 KiB" in message
        refused, answered = stream_infer(
            server, infer_request(huge), infer_request("a", "next"), compression=GZIP
        )
        assert "over the limit" in refused.error_message
        assert (answered.error_message, answered.infer_response.id) == ("", "next")
        for call in (reflect, check_health):
            assert failure(call, server, huge[: 10 << 20])[0] == "RESOURCE_EXHAUSTED"
        assert peak_kilobytes(server) - before < 8 << 10


def test_an_idle_stream_holds_no_inflated_request(tiny):
    def requests():
        yield infer_request("a" * (60 << 20))
        done.wait()

    done = threading.Event()
    with Server(tiny) as server, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        before = peak_kilobytes(server)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
        streams = []
        for _ in range(4):
            streams.append(stub.ModelStreamInfer(requests(), TIMEOUT, compression=GZIP))
            reason = next(streams[-1]).infer_response.parameters["error_reason"]
            assert reason.string_param == "context_length_exceeded"
        assert peak_kilobytes(server) - before < 100 << 10


def test_nothing_is_inflated_for_a_caller_without_a_key(tiny):
    request = pb.TokenizeRequest(text="a" * (60 << 20))
    with Server(tiny, "--api-key", "a") as server:
        before = peak_kilobytes(server)
        assert failure(server.stub.Tokenize, request, compression=GZIP)[0] == "UNAUTHENTICATED"
        assert peak_kilobytes(server) - before < 8 << 10


def test_compression_can_be_turned_off(tiny):
    request = pb.TokenizeRequest(text="a" * 1000)
    with Server(tiny, "--compression", "off") as server:
        code, message = failure(server.stub.Tokenize, request, compression=GZIP)
        assert code == "UNIMPLEMENTED" and "gzip" in message
