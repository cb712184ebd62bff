"""Who shares a cached prefix with whom, in every API."""

import re

import grpc
import pytest
from harness import TIMEOUT, Server, bearer, eventually, join, pb, services
from test_compression import infer_request
from test_security import context, tls_flags
from tritonclient.grpc import service_pb2_grpc

PROMPT = "Nobody else may learn what this prompt says. " * 3


class Caller:
    """A client with a key, a certificate and a salt, of which each may be absent."""

    def __init__(self, server, pki=None, holder=None, key=None, salt=""):
        self.server, self.salt = server, salt
        self.metadata = bearer(key) if key else []
        self.tls = context(pki, holder) if pki else None
        self.channel = server.channel
        if pki:
            files = "ca.crt", f"{holder}.key", f"{holder}.crt"
            credentials = grpc.ssl_channel_credentials(*((pki / one).read_bytes() for one in files))
            options = [("grpc.enable_http_proxy", 0)]
            self.channel = grpc.secure_channel(server.address, credentials, options)

    def generate(self):
        request = pb.GenerateRequest(prompt=PROMPT, max_tokens=1, cache_salt=self.salt)
        join(services.InferenceStub(self.channel).Generate(request, TIMEOUT, self.metadata))

    def post(self, path, fields):
        fields |= {"max_tokens": 1, "cache_salt": self.salt}
        assert self.server.post(path, fields, headers=self.metadata, tls=self.tls)[0] == 200

    def completions(self):
        self.post("completions", {"prompt": PROMPT})

    def chat(self):
        self.post("chat/completions", {"messages": [{"role": "user", "content": PROMPT}]})

    def infer_request(self):
        request = infer_request(PROMPT)
        request.parameters["cache_salt"].string_param = self.salt
        return request

    def infer(self):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        stub.ModelInfer(self.infer_request(), TIMEOUT, self.metadata)

    def stream_infer(self):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        (reply,) = stub.ModelStreamInfer(iter([self.infer_request()]), TIMEOUT, self.metadata)
        assert not reply.error_message

    def reads_cache(self, api):
        """By the log, since not every API's response says."""
        calls = self.server.log.count("cached_tokens")
        getattr(self, api)()
        eventually(lambda: self.server.log.count("cached_tokens") > calls)
        return re.findall(r"cached_tokens=(\d+)", self.server.log)[-1] != "0"


def two_callers(server, pki, difference):
    if difference == "certificate":
        return Caller(server, pki, "client"), Caller(server, pki, "colleague")
    if difference == "salt":
        return Caller(server, salt="1"), Caller(server, salt="2")
    if difference == "salt or none":
        return Caller(server), Caller(server, salt="1")
    return Caller(server, key="a", salt="1"), Caller(server, key="b", salt="1")


def flags_for(pki, difference):
    if difference == "certificate":
        return [*tls_flags(pki), "--tls-client-ca", pki / "ca.crt"]
    return ["--api-key", "a,b"] if difference == "key" else []


DIFFERENCES = ["key", "key that a gateway checks", "certificate", "salt", "salt or none"]


@pytest.mark.parametrize("difference", DIFFERENCES)
@pytest.mark.parametrize("api", ["generate", "completions", "chat", "infer", "stream_infer"])
def test_two_callers_share_no_cached_token_and_one_does(tiny, pki, api, difference):
    with Server(tiny, *flags_for(pki, difference)) as server:
        first, second = two_callers(server, pki, difference)
        reads = [caller.reads_cache(api) for caller in (first, second, first, second)]
        assert reads == [False, False, True, True]


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_caller_is_the_same_in_every_api(tiny, pki, difference):
    with Server(tiny, *flags_for(pki, difference)) as server:
        first, second = two_callers(server, pki, difference)
        first.reads_cache("stream_infer")
        assert not second.reads_cache("completions")
        assert all(first.reads_cache(api) for api in ("completions", "infer", "generate"))


def test_a_salt_cannot_stand_in_for_part_of_a_key(tiny):
    with Server(tiny) as server:
        Caller(server, key="ab", salt="c").reads_cache("generate")
        assert not Caller(server, key="a", salt="bc").reads_cache("generate")


@pytest.mark.parametrize("fields", [{"cache_prompt": False}, {"skip_reading_prefix_cache": True}])
def test_a_request_may_do_without_the_cache(tiny, fields):
    def cached(**more):
        usage = server.post("completions", {"prompt": PROMPT, "max_tokens": 1, **more})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    with Server(tiny) as server:
        assert [cached(), cached(**fields), cached(**fields), cached()] == [False] * 3 + [True]
