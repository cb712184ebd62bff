"""How `serve` starts, refuses to start, and stops."""

import json
import re
import shlex
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import SMOL, TIMEOUT, Server, error, join, pb, services

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
WHY_NO_GPU = "no CUDA back end|no NVIDIA driver|NVIDIA driver s(ees no GPU|upports CUDA)"
ENDLESS = {"prompt": "Hi", "ignore_eos": True}


def refusal(*arguments, **options):
    return error("serve", "--grpc", "127.0.0.1:0", "--http", "off", *arguments, **options)


def test_says_what_it_uses_and_suggests_a_call_that_works():
    with Server(SMOL, "--quantize", "int4", "--device", "auto", env=NO_GPU) as server:
        rows = {line[:12].strip(): line[12:] for line in server.log.splitlines()}
        assert "int4" in rows["Model"]
        assert rows["Device"].startswith("cpu")
        assert re.search(WHY_NO_GPU, rows["No GPU"])
        assert "MiB of weights" in rows["Memory"]
        (call,) = [line for line in server.log.splitlines() if " generate " in line]
        call = [*shlex.split(call), "--max-tokens", "8"]
        assert subprocess.check_output(call, timeout=TIMEOUT).strip()


def test_follows_its_flags(tiny):
    with Server(tiny, "--name", "mine", "--context", 40, "--kv-cache-mb", 1) as server:
        (model,) = server.stub.ListModels(pb.ListModelsRequest()).models
        assert (model.name, model.context_length) == ("mine", 40)
        reply = server.generate(tokens={"ids": [5] * 30}, ignore_eos=True)
        assert (len(reply.token_ids), reply.finish_reason) == (10, pb.FINISH_REASON_LENGTH)


def test_names_a_model_after_its_folder_and_refuses_its_port_to_another(tiny):
    with Server(f"{tiny}/") as server:
        assert "already in use" in refusal(tiny, "--grpc", server.address)
        assert server.stub.ListModels(pb.ListModelsRequest()).models[0].name == "tiny"


def test_refuses_cuda_with_no_gpu(tiny):
    assert re.search(WHY_NO_GPU, refusal(tiny, "--device", "cuda", env=NO_GPU))


def test_refuses_a_missing_folder(tmp_path):
    assert str(tmp_path / "absent") in refusal(tmp_path / "absent")


@pytest.mark.parametrize("pattern", ["config.json", "model*.safetensors", "tokenizer.json"])
def test_refuses_a_file_that_is_cut_off_or_missing(tiny, pattern):
    name = max(tiny.glob(pattern)).name
    whole = (tiny / name).read_bytes()
    for length in (len(whole) - 5, 20, 0):
        (tiny / name).write_bytes(whole[:length])
        assert name in refusal(tiny)
    (tiny / name).unlink()
    assert name in refusal(tiny)


def test_refuses_an_unknown_architecture_before_it_downloads_weights(tmp_path):
    config = json.dumps({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}).encode()
    asked = set()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.add(self.path.rpartition("/")[2])
            self.send_response(200 if self.path.endswith("/config.json") else 404)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", '"e"')
            self.send_header("Content-Length", str(len(config)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(config)

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        assert "mamba" in refusal("some/model", env=env).lower()
        hub.shutdown()
    # Quantizers' settings, and the list of files in case there is a GGUF.
    others = {"quantize_config.json", "quant_config.json", "hf_quant_config.json", "main"}
    assert asked - others == {"config.json"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_turns_health_off_and_lets_a_reply_finish(stop):
    with Server(SMOL, "--quantize", "int4", "--grace-seconds", TIMEOUT) as server:
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        stream = server.stream(**ENDLESS, max_tokens=64)
        first = next(stream)
        server.process.send_signal(stop)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert len(join([first, *stream]).token_ids) == 64
        assert server.wait() == 0


def test_a_reply_that_outlasts_the_grace_is_told_why_it_ends():
    with Server(SMOL, "--quantize", "int4", "--grace-seconds", 0.1) as server:
        stream = server.stream(**ENDLESS)
        next(stream)
        server.process.terminate()
        with pytest.raises(grpc.RpcError) as ending:
            join(stream)
        assert ending.value.code() == grpc.StatusCode.UNAVAILABLE
        assert "shutting down" in ending.value.details()
        assert server.wait() == 0


def test_a_reader_that_stalls_holds_up_neither_others_nor_the_exit(roomy):
    request = {**ENDLESS, "max_tokens": 2000, "logprobs": True, "seed": 1}
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    # The counts of drafts would differ from reply to reply.
    flags = ["--grace-seconds", 0.1, "--speculate", "off"]
    with Server(roomy, *flags) as server, server.connect(*small_window) as channel:
        stub = services.InferenceStub(channel)
        late, never = (stub.Generate(pb.GenerateRequest(**request)) for _ in range(2))
        first = next(late)
        next(never)
        expected = server.generate(**request)
        pieces = [first, *late]
        assert join(pieces) == expected
        assert len(pieces) < 200  # What did not fit the window has waited, and comes as one.
        server.process.terminate()
        assert server.wait() == 0


def test_warns_of_generation_settings_that_cannot_work(tiny):
    settings = '{"eos_token_id": 9999, "suppress_tokens": [40], "num_beams": 1}'
    (tiny / "generation_config.json").write_text(settings)
    with Server(tiny) as server:
        assert "id 9999 is beyond" in server.log
        assert "not followed: suppress_tokens\n" in server.log
