"""What an operator sees and sets: probes, metrics, logs, variables and limits."""

import contextlib
import json
import os
import re
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import (
    FIXTURES,
    PROGRAM,
    TIMEOUT,
    Server,
    error,
    eventually,
    failure,
    join,
    output,
    pb,
    report,
    services,
)

ENDLESS = {"prompt": "Hi", "ignore_eos": True}
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def is_serving(server, service):
    request = health_pb2.HealthCheckRequest(service=service)
    answer = health_pb2_grpc.HealthStub(server.channel).Check(request)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def test_a_loading_server_is_live_but_not_ready_and_stops_at_once(tiny, tmp_path):
    os.mkfifo(tmp_path / "template")  # Nothing writes to it, so the load never ends.
    ports = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    command = [PROGRAM, "serve", tiny, *ports, "--chat-template", tmp_path / "template"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        server = Server.__new__(Server)
        server.url = re.search(r"http://\S+", process.stderr.readline())[0]
        answers = server.get("/livez"), server.get("/readyz")
        process.terminate()
        assert process.wait(TIMEOUT) == 0
    assert answers == ((200, "ok\n"), (503, "loading\n"))


def test_takes_requests_for_a_while_after_readiness_goes_off(tiny):
    with Server(tiny, "--drain-delay-seconds", TIMEOUT) as server:
        assert server.get("/readyz") == (200, "ok\n")
        server.process.terminate()
        server.await_line("Stopping")
        assert server.get("/readyz") == (503, "shutting down\n")
        assert server.get("/livez")[0] == 200
        assert not is_serving(server, "") and is_serving(server, "liveness")
        assert len(server.generate(**ENDLESS, max_tokens=3).token_ids) == 3
        eventually(lambda: server.process.terminate() or server.process.poll() is not None)


def test_metrics_follow_the_work(tiny):
    request = {"tokens": {"ids": [5] * 40}, "max_tokens": 10, "ignore_eos": True}
    with Server(tiny) as server:
        server.generate(**request)
        server.generate(**request)
        failure(server.generate, model="other", **request)
        expected = {
            "prompt_tokens_total": 80,
            "prefix_cache_hit_tokens_total": 32,
            "generated_tokens_total": 20,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 18,
            "request_duration_seconds_count": 2,
            "requests_running": 0,
            "requests_waiting": 0,
            "preemptions_total": 0,
        }
        assert {name: server.metric(f"bitsift_{name}") for name in expected} == expected
        assert server.metric("bitsift_requests_total", model="tiny", code="OK") == 2
        assert server.metric("bitsift_requests_total", model="", code="NOT_FOUND") == 1
        assert 0 < server.metric("bitsift_kv_cache_evictable_ratio") < 1
        assert server.get("/nothing")[0] == 404


@pytest.mark.parametrize(("family", "bits"), [("llama", 8), ("llama", 4), ("mixtral", 8)])
def test_counts_the_bytes_of_weights_that_a_step_needs(family, bits):
    model = [FIXTURES / "models" / family, "--quantize", "int4+4", "--random-weights"]
    config = json.loads((model[0] / "config.json").read_text())
    matrices = [one for one in report("inspect", *model)["tensors"] if len(one["shape"]) > 1]
    chosen = config.get("num_experts_per_tok", 1) / config.get("num_local_experts", 1)
    layers = sum(
        one["bytes"] * (chosen if "experts" in one["name"] else 1)
        for one in matrices
        if "layers" in one["name"]
    )
    head = [one["bytes"] for one in matrices if "layers" not in one["name"]][-1]
    with Server(*model, "--full-head") as server:
        server.generate(tokens={"ids": [5]}, max_tokens=3, weight_bits=bits)
        decoded = server.metric("bitsift_weight_bytes_decoded_total")
    assert decoded == pytest.approx(3 * (layers + head) * bits / 8, abs=8)


def test_logs_a_line_for_each_request_with_its_id_and_none_of_its_text(tiny):
    with Server(tiny) as server:
        stream = server.stream(prompt="Hi secret", max_tokens=4, ignore_eos=True)
        join(stream)
        given = dict(stream.trailing_metadata())["x-request-id"]
        failure(server.generate, model="secret", prompt="Hi", metadata=[("x-request-id", "mine")])
    first, second = [line for line in server.lines if " request " in line]
    assert re.search(rf"info request id={given} method=Generate model=tiny code=OK ", first)
    assert " completion_tokens=4 " in first and " peer=127.0.0.1:" in first
    assert re.search("warning request id=mine .* code=NOT_FOUND", second)
    assert "secret" not in server.log


def test_every_line_of_a_json_log_is_json(tiny, tmp_path):
    with Server(tiny, "--log-format", "json") as server:
        server.generate(**ENDLESS, max_tokens=4)
        # Text that is not UTF-8 makes Protobuf complain.
        failure(server.channel.unary_unary("/bitsift.v1.Inference/Tokenize"), b"\x12\x01\xff")
    events = [json.loads(line) for line in server.lines]
    kinds = {"remark", "ready", "request", "protobuf", "stopping"}
    assert {event["event"] for event in events} == kinds
    assert [event["completion_tokens"] for event in events if event.get("code") == "OK"] == [4]

    ending = error(
        "serve",
        tmp_path / "absent",
        "--http",
        "off",
        "--grpc",
        "127.0.0.1:0",
        "--log-format",
        "json",
    )
    assert json.loads(ending)["level"] == "error"


def test_a_log_that_nobody_reads_stops_neither_requests_nor_the_exit(tiny):
    with Server(tiny) as server:
        server.reading.clear()
        for _ in range(30):
            metadata = [("x-request-id", "x" * 128)]
            ask = server.stub.ListModels.future
            calls = [ask(pb.ListModelsRequest(), metadata=metadata) for _ in range(400)]
            assert all(call.result().models for call in calls)
        assert server.metric("bitsift_log_lines_dropped_total") > 0


def test_every_flag_is_also_a_variable(tiny):
    env = {"BITSIFT_MODEL": str(tiny), "BITSIFT_CONTEXT": "40", "BITSIFT_NAME": "overridden"}
    with Server("--name", "mine", env=env) as server:
        (model,) = server.stub.ListModels(pb.ListModelsRequest()).models
        assert (model.name, model.context_length) == ("mine", 40)
        env |= {"BITSIFT_SERVER": server.address, "BITSIFT_JSON": "1", "BITSIFT_MAX_TOKENS": "1"}
        assert len(json.loads(output("generate", "--raw", "Hi", env=env))["token_ids"]) == 1
    assert "2 layers" in output(
        "inspect", env={"BITSIFT_MODEL": str(tiny), "BITSIFT_JSON": "false"}
    )
    assert "BITSIFT_MAX_BATCH is set" in error(
        "serve", tiny, env={"BITSIFT_MAX_BATCH": "x"}, status=2
    )


def test_refuses_an_http_port_that_is_taken(tiny):
    with Server(tiny) as server:
        taken = server.url.removeprefix("http://")
        assert "--http: cannot listen" in error("serve", tiny, "--http", taken)


def test_names_the_limit_of_open_calls(roomy):
    with Server(roomy, "--max-streams", 2, "--grace-seconds", 0) as server:
        streams = [server.stream(**ENDLESS) for _ in range(2)]
        assert all(next(stream) for stream in streams)
        code, message = failure(server.generate, **ENDLESS, max_tokens=1)
        assert code == "RESOURCE_EXHAUSTED" and "--max-streams" in message
        assert is_serving(server, "")
        streams[0].cancel()
        eventually(lambda: server.metric("bitsift_open_calls") == 1)
        assert server.generate(**ENDLESS, max_tokens=1).token_ids


def test_names_the_limit_of_unread_output(roomy):
    with Server(roomy, "--max-unread-kb", 4) as server, server.connect(*SMALL_WINDOW) as channel:
        stream = services.InferenceStub(channel).Generate(pb.GenerateRequest(**ENDLESS))
        next(stream)
        eventually(lambda: server.metric("bitsift_requests_running") == 0)
        code, message = failure(join, stream)
        assert code == "RESOURCE_EXHAUSTED" and "--max-unread-kb" in message


def test_names_the_limit_of_headers(tiny):
    with Server(tiny) as server:
        assert server.generate(**ENDLESS, max_tokens=1, metadata=[("a", "b" * 15000)]).token_ids
        code, message = failure(server.generate, **ENDLESS, metadata=[("a", "b" * 17000)])
        assert code == "RESOURCE_EXHAUSTED" and "metadata size" in message
        assert server.get("/livez", {"a": "b" * 17000})[0] == 431


def test_variables_yield_to_typed_flags_and_touch_only_their_own_command(tiny):
    env = {"BITSIFT_KV_CACHE_MB": "8", "BITSIFT_SERVER": "no port", "BITSIFT_JSON": "maybe"}
    with Server(tiny, "--memory-fraction", 0.01, env=env) as server:
        assert "up to 8.0 MiB" not in server.log
        env = {"BITSIFT_LOGPROBS": "0", "BITSIFT_CONTEXT": "x"}
        output("generate", "--server", server.address, "--raw", "--max-tokens", 1, "Hi", env=env)


def test_after_the_delay_clients_take_new_requests_to_another_replica(roomy):
    flags = [roomy, "--drain-delay-seconds", 0.01, "--grace-seconds", TIMEOUT]
    with Server(*flags) as first, Server(*flags) as second:
        both = f"ipv4:{first.address},{second.address}"
        with grpc.insecure_channel(both, [("grpc.enable_http_proxy", 0)]) as channel:
            stub = services.InferenceStub(channel)
            live = stub.Generate(pb.GenerateRequest(**ENDLESS))
            next(live)
            leaving, staying = (
                (first, second) if first.metric("bitsift_open_calls") else (second, first)
            )
            leaving.process.terminate()
            short = pb.GenerateRequest(**ENDLESS, max_tokens=1)
            while not staying.metric("bitsift_generated_tokens_total"):
                # gRPC cancels a call that crosses its GOAWAY on the wire.
                call = stub.Generate(short, wait_for_ready=True)
                with contextlib.suppress(grpc.RpcError):
                    join(call)
                assert call.code() in (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED)
            assert join(stub.Generate(short)).token_ids
            assert leaving.metric("bitsift_requests_running") == 1
            live.cancel()
            assert leaving.wait() == 0


def test_calls_of_every_kind_may_be_cancelled_time_out_or_meet_a_stop(tiny):
    requests = {
        "Score": pb.ScoreRequest(prompt="Hi there"),
        "Tokenize": pb.TokenizeRequest(text="large enough for another thread " * 1000),
        "Detokenize": pb.DetokenizeRequest(ids=[5] * 20000),
        "ListModels": pb.ListModelsRequest(),
    }
    with Server(tiny) as server:

        def start_many(timeouts):
            return [
                getattr(server.stub, method).future(request, timeout=timeout)
                for timeout in timeouts
                for method, request in requests.items()
            ]

        for call in start_many([TIMEOUT] * 20):
            call.cancel()
        late = {call.code().name for call in start_many([i / 2000 for i in range(20)])}
        assert late - {"OK"} == {"DEADLINE_EXCEEDED"}
        eventually(lambda: server.metric("bitsift_open_calls") == 0)
        last = start_many([TIMEOUT] * 20)
        server.process.terminate()
        assert {call.code().name for call in last} <= {"OK", "UNAVAILABLE", "CANCELLED"}
        assert server.wait() == 0
