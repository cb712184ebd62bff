"""Keys' names, limits and metrics, and reading keys and certificates again."""

import json
import queue
import shutil
import signal
import ssl

import grpc
import pytest
from harness import TIMEOUT, Server, bearer, eventually, failure, pb, services
from test_compression import infer_request
from test_security import context, tls_flags
from tritonclient.grpc import service_pb2_grpc

ASK = {"prompt": [5] * 10, "max_tokens": 4, "ignore_eos": True}


def ask(server, key, **options):
    return server.http("POST", "/v1/completions", json.dumps(ASK), bearer(key), **options)


def reload(server, event="reloaded"):
    before = server.log.count(f" {event} ")
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count(f" {event} ") > before)


def test_limits_and_metrics_go_by_name(roomy, tmp_path):
    (keys := tmp_path / "keys").write_text(
        "a1 name=ann requests_per_minute=2\na2 name=ann requests_per_minute=2\n"
        "b name=bob tokens_per_minute=10\nc name=cy max_calls=1\nscraper\n"
    )
    with Server(roomy, "--api-keys-file", keys) as server:
        assert [ask(server, key).status for key in ("a1", "a2", "b")] == [200] * 3
        refusal = ask(server, "a1")
        assert refusal.status == 429 and "2 requests a minute" in refusal.text
        assert 1 < int(refusal.getheader("Retry-After")) <= 30
        assert "10 tokens a minute" in ask(server, "b").text
        stream = server.stream(prompt="a", ignore_eos=True, metadata=bearer("c"))
        next(stream)
        assert "limit of 1 open calls" in ask(server, "c").text
        stream.cancel()
        eventually(lambda: ask(server, "c").status == 200)

        everyone = server.get("/metrics", bearer("scraper"))[1]
        for line in (
            'bitsift_key_prompt_tokens_total{key="ann"} 20',
            'bitsift_key_generated_tokens_total{key="bob"} 4',
            'bitsift_key_requests_total{key="ann",code="RESOURCE_EXHAUSTED"} 1',
            'bitsift_key_open_calls{key="cy"} 0',
        ):
            assert line + "\n" in everyone
        own = server.get("/metrics", bearer("b"))[1]
        assert '"bob"' in own and '"ann"' not in own
        server.await_line("reason=key_limit .* key=1 key_name=ann")
        reload(server)
        assert ask(server, "a1").status == 429


def test_a_hangup_replaces_the_keys_unless_the_file_is_bad(tiny, tmp_path):
    (keys := tmp_path / "keys").write_text("old\n")
    with Server(tiny, "--api-keys-file", keys) as server:
        requests = queue.Queue()
        stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
        stream = stub.ModelStreamInfer(iter(requests.get, None), TIMEOUT, bearer("old"))
        requests.put(infer_request("Hi"))
        assert not next(stream).error_message

        for damage in (lambda: keys.write_text(""), keys.unlink):
            damage()
            reload(server, "reload_failed")
            assert [ask(server, key).status for key in ("old", "new")] == [200, 401]
        assert "bitsift_last_reload_successful 0" in server.get("/metrics", bearer("old"))[1]

        keys.write_text("new\n")
        reload(server)
        assert [ask(server, key).status for key in ("old", "new")] == [401, 200]
        assert failure(server.generate, prompt="a", metadata=bearer("old"))[0] == "UNAUTHENTICATED"
        requests.put(infer_request("Hi"))
        assert "not known" in next(stream).error_message
        requests.put(None)


def test_a_hangup_replaces_the_certificates_of_both_ports(tiny, pki, tmp_path):
    def connect(holder):
        files = "ca.crt", f"{holder}.key", f"{holder}.crt"
        credentials = grpc.ssl_channel_credentials(*((pki / one).read_bytes() for one in files))
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.secure_channel(server.address, credentials, options)
        return lambda: services.InferenceStub(channel).ListModels(pb.ListModelsRequest(), TIMEOUT)

    def install(**sources):
        for target, source in sources.items():
            shutil.copy(pki / source, tmp_path / target.replace("_", "."))

    install(server_crt="server.crt", server_key="server.key", ca_crt="ca.crt")
    with Server(tiny, *tls_flags(tmp_path), "--tls-client-ca", tmp_path / "ca.crt") as server:
        earlier = connect("client")
        assert earlier().models
        install(server_crt="stranger.crt")
        reload(server, "reload_failed")
        assert connect("client")().models

        install(server_key="stranger.key")
        reload(server)
        assert failure(connect("client"))[0] == "UNAVAILABLE"
        with pytest.raises(ssl.SSLCertVerificationError):
            server.get("/livez", tls=context(pki))
        assert earlier().models

        install(server_crt="server.crt", server_key="server.key", ca_crt="stranger.crt")
        reload(server)
        assert connect("stranger")().models
        assert failure(connect("client"))[0] == "UNAVAILABLE"
        assert server.get("/metrics", tls=context(pki, "stranger"))[0] == 200
