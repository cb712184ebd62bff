"""TLS, client certificates and keys, on both ports."""

import ssl

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import TIMEOUT, Server, bearer, error, failure, output, pb, services

ASK = {"tokens": {"ids": [5] * 40}, "max_tokens": 1}


def tls_flags(pki):
    return ["--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key"]


def list_models(server, pki, holder=None):
    own = [(pki / f"{holder}.{part}").read_bytes() for part in ("key", "crt") if holder]
    credentials = grpc.ssl_channel_credentials((pki / "ca.crt").read_bytes(), *own)
    with grpc.secure_channel(server.address, credentials, [("grpc.enable_http_proxy", 0)]) as line:
        return services.InferenceStub(line).ListModels(pb.ListModelsRequest(), TIMEOUT).models


def context(pki, holder=None):
    tls = ssl.create_default_context(cafile=pki / "ca.crt")
    if holder:
        tls.load_cert_chain(pki / f"{holder}.crt", pki / f"{holder}.key")
    return tls


@pytest.mark.parametrize("from_windows", [False, True])
def test_tls_covers_both_ports(tiny, pki, tmp_path, from_windows):
    for name in ("server.crt", "server.key"):
        pem = (pki / name).read_bytes()
        saved = b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n") if from_windows else pem
        (tmp_path / name).write_bytes(saved)
    with Server(tiny, *tls_flags(tmp_path)) as server:
        assert list_models(server, pki)
        assert server.get("/metrics", tls=context(pki))[0] == 200
        assert failure(server.generate, **ASK)[0] == "UNAVAILABLE"
        server.url = server.url.replace("https", "http")
        with pytest.raises(OSError):
            server.get("/metrics")


def test_client_certificates_guard_all_but_the_probes(tiny, pki):
    with Server(tiny, *tls_flags(pki), "--tls-client-ca", pki / "ca.crt") as server:
        assert list_models(server, pki, "client")
        assert failure(list_models, server, pki)[0] == "UNAVAILABLE"
        assert failure(list_models, server, pki, "stranger")[0] == "UNAVAILABLE"
        assert server.get("/metrics", tls=context(pki, "client"))[0] == 200
        assert server.get("/metrics", tls=context(pki))[0] == 403
        assert server.get("/readyz", tls=context(pki))[0] == 200
        with pytest.raises(OSError):
            server.get("/metrics", tls=context(pki, "stranger"))


def test_says_what_is_wrong_with_a_certificate(tiny, pki):
    def refusal(certificate, key):
        return error("serve", tiny, "--tls-cert", pki / certificate, "--tls-key", pki / key)

    assert "is not the key of" in refusal("server.crt", "client.key")
    assert "expected a certificate in PEM" in refusal("server.key", "server.key")
    assert "expected a private key in PEM" in refusal("server.crt", "server.crt")
    assert "absent" in refusal("absent", "server.key")
    assert "needs both" in error("serve", tiny, "--tls-client-ca", pki / "ca.crt")


def test_keys_guard_every_call_but_health(tiny, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffrom-file\r\n# not-a-key\r\n")
    env = {"BITSIFT_API_KEY": "first,second"}
    with Server(tiny, "--api-keys-file", tmp_path / "keys", env=env) as server:
        for key in ("first", "second", "from-file"):
            assert server.generate(**ASK, metadata=bearer(key)).token_ids
            assert server.get("/metrics", bearer(key))[0] == 200
        for wrong in ([], bearer("not-a-key"), bearer("first,second")):
            assert failure(server.generate, **ASK, metadata=wrong)[0] == "UNAUTHENTICATED"
            for method in ("Score", "Tokenize", "Detokenize", "ListModels"):
                request = getattr(pb, f"{method}Request")()
                call = getattr(server.stub, method)
                assert failure(call, request, metadata=wrong)[0] == "UNAUTHENTICATED"
            assert server.get("/metrics", wrong)[0] == 401
        assert server.get("/readyz")[0] == 200
        health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert "from-file" not in server.log and "not-a-key" not in server.log


def test_no_keys_where_some_were_meant_is_an_error(tiny, tmp_path):
    (tmp_path / "keys").write_text("\n")
    assert "at least one key" in error("serve", tiny, "--api-keys-file", tmp_path / "keys")
    assert "empty" in error("serve", tiny, "--api-key", "", status=2)
    for name in ("BITSIFT_API_KEY", "BITSIFT_API_KEYS_FILE", "BITSIFT_TLS_CLIENT_CA"):
        assert f"{name} is set" in error("serve", tiny, env={name: ""}, status=2)
    assert "second" not in error("serve", tiny, "--api-key", "first,", "second")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("BITSIFT_API_KEYS", "BITSIFT_API_KEY"),
        ("BITSIFT_APIKEY", "BITSIFT_API_KEY"),
        ("BITSHIFT_API_KEY", "BITSIFT_API_KEY"),
        ("bitsift_api_key", "BITSIFT_API_KEY"),
        ("BITSIFT_API_KEY_FILE", "BITSIFT_API_KEYS_FILE"),
        ("BITSIFT_TSL_CERT", "BITSIFT_TLS_CERT"),
        ("BITSIFT_ALLOWED_ORIGIN", "BITSIFT_ALLOW_ORIGIN"),
        ("BITSIFT_MODELS", "BITSIFT_MODEL"),
    ],
)
def test_a_near_miss_of_a_variable_names_the_right_one(tiny, given, meant):
    message = error("serve", tiny, env={given: "hunter2"}, status=2)
    assert f"no variable {given}: did you mean {meant}?" in message and "hunter2" not in message


def test_other_variables_stop_a_server_only_if_they_seem_to_hold_its_key(tiny):
    assert "BITSIFT_API_KEY" in error("serve", tiny, env={"BITSIFT_AUTH_TOKEN": "a"})
    assert output("serve", "--help", env={"BITSIFT_API_KEYS": "a"})
    with Server(tiny, env={"BITSIFT_TOKENIZER": "a", "BITSIFT_SERVICE": "b"}) as server:
        assert "stand for no flag: BITSIFT_SERVICE, BITSIFT_TOKENIZER" in server.log
    others = {"BITSIFT_AUTH_TOKEN": "a", "BITSIFT_HOME": "b", "BITSIFT_PORT": "c"}
    with Server(tiny, "--api-key", "a", env=others | {"BITSIFT_SERVER": "d"}) as server:
        assert f"stand for no flag: {', '.join(others)}\n" in server.log


@pytest.mark.parametrize(
    "line",
    [
        "BITSIFT_API_KEY=hunter2",
        "export BITSIFT_API_KEY=hunter2",
        "api_key=hunter2",
        "BITSIFT_API_KEY:hunter2",
    ],
)
def test_a_keys_file_is_no_env_file(tiny, tmp_path, line):
    (tmp_path / "keys").write_text(f"bitsift_c2VjcmV0==\n{line}\n")
    message = error("serve", tiny, "--api-keys-file", tmp_path / "keys")
    assert "key 2: a key stands alone" in message and "hunter2" not in message


@pytest.mark.parametrize(
    ("flags", "warning"), [([], "has no key"), (["--api-key", "a"], "has no TLS")]
)
def test_warns_of_a_port_that_is_open(tiny, flags, warning):
    with Server(tiny, *flags) as server:
        assert "Warning" not in server.log
    with Server(tiny, "--grpc", "0.0.0.0:0", *flags) as server:
        assert f"--grpc {server.address} {warning}" in server.log
