"""A GPU that fails, or is too small. It is ptxsim's, and gpu_faults.cc plants the faults."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import (
    FIXTURES,
    PROGRAM,
    Server,
    admin_pb,
    error,
    eventually,
    failure,
    join,
    pb,
    run,
)

pytestmark = pytest.mark.skipif(
    "ptxsim" not in os.environ.get("LD_LIBRARY_PATH", ""), reason="it needs ptxsim"
)
# Times mean nothing under the simulator.
UNTUNED = ["--device", "cuda", "--cuda-tune-seconds", 0]
SMALL = [*UNTUNED, "--max-batch", 2, "--context", 64]
# With room for a step that goes to cuBLASLt.
LARGE = [*UNTUNED, "--max-batch", 4, "--context", 256]
# So small a model has a choice of kernels only above 64 tokens.
TUNABLE = ["--max-batch", 2, "--context", 33]
PORTS = ["--grpc", "127.0.0.1:0", "--http", "off"]
ENDLESS = {"prompt": "Hi", "ignore_eos": True}
# As for every token in tests/server/model.
TOLERANCE = 0.06


def planted(faults="", **files):
    """The environment of a Hopper GPU with these faults. See gpu_faults.cc for the files."""
    library = Path(PROGRAM).parent / "tests/e2e/libgpu_faults.so"
    names = {f"GPU_{name.upper()}": str(path) for name, path in files.items()}
    return {"LD_PRELOAD": str(library), "PTXSIM_ARCH": "90", "GPU_FAULTS": faults} | names


def turned_off(log):
    return re.findall(r"self-check turned off ([\w-]+)", log)


def score(server, ids):
    return list(server.stub.Score(pb.ScoreRequest(tokens={"ids": ids})).logprobs)


def assert_right_scores(server, model, prompt_tokens=40):
    """Those of a prompt, and of the decode steps after it."""
    prompt = [(5 + 37 * i) % 300 for i in range(prompt_tokens)]
    reply = server.generate(
        tokens={"ids": prompt}, max_tokens=8, ignore_eos=True, logprobs=True, seed=1
    )
    with Server(model, "--device", "reference") as reference:
        expected = score(reference, prompt + list(reply.token_ids))
    assert score(server, prompt) + list(reply.logprobs) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("faults", "flags", "paths"),
    [
        ("dependent-launch", SMALL, ["dependent-launch"]),
        ("wgmma", SMALL, ["wgmma"]),
        ("graphs", SMALL, ["graphs"]),
        ("cublaslt", [*LARGE, "--cuda-disable", "wgmma"], ["cublaslt"]),
        ("wgmma-launch,graph-memory", SMALL, ["wgmma", "graphs"]),
    ],
)
def test_a_faulty_fast_path_is_turned_off_and_no_other(tiny, faults, flags, paths):
    with Server(tiny, *flags, env=planted(faults)) as server:
        assert turned_off(server.log) == paths
        disabled = flags[-1:] if "--cuda-disable" in flags else []
        assert re.findall(r", ([\w-]+) off", server.log) == disabled + paths
        assert_right_scores(server, tiny)


def test_a_faulty_fusion_is_found(tiny):
    """An MLP's GEMMs are fused only if they multiply in f16, and its width is a multiple of 32."""
    config = json.loads((tiny / "config.json").read_text())
    (tiny / "config.json").write_text(json.dumps(config | {"intermediate_size": 96}))
    flags = [*SMALL, "--random-weights", "--quantize", "int8"]
    with Server(tiny, *flags, env=planted("hand-over")) as server:
        assert re.search("turned off wgmma: .*the fusion of", server.log)


def test_a_fast_path_that_is_disabled_is_never_used(tiny):
    paths = "dependent-launch,wgmma,graphs,cublaslt"
    with Server(tiny, *LARGE, "--cuda-disable", paths, env=planted(paths)) as server:
        assert turned_off(server.log) == []
        assert_right_scores(server, tiny)


def tuned_start(model, cache, faults="", *flags):
    """Returns the log, the choices on file, and whether anything was timed."""
    trace = model.parent / "trace"
    trace.write_text("")
    environment = planted(faults, trace=trace) | {"XDG_CACHE_HOME": str(cache)}
    sizes = [*TUNABLE, "--cuda-tune-seconds", 3600]
    with Server(model, "--device", "cuda", *sizes, *flags, env=environment) as server:
        assert turned_off(server.log) == []
        before = trace.read_text()
        assert_right_scores(server, model, prompt_tokens=20)
        assert "loads" not in trace.read_text().removeprefix(before)
    files = cache.glob("bitsift/gpu-plans/*") if cache.is_dir() else []
    lines = [line for file in files for line in file.read_text().splitlines()]
    return server.log, [line.split("\t")[1] for line in lines], "times" in before.split()


def test_the_fastest_kernels_that_pass_are_chosen_once(tiny, tmp_path):
    """gpu_faults.cc makes up the timings."""
    cache = tmp_path / "cache"
    log, choices, timed = tuned_start(tiny, cache)
    assert timed
    assert f"timed the kernels of {len(choices)} shapes" in log
    assert any("splits=1" in choice for choice in choices)

    log, kept, timed = tuned_start(tiny, cache)
    assert (kept, timed, "Tuning" in log) == (choices, False, False)

    # What is on file is checked at each start.
    log, others, timed = tuned_start(tiny, cache, "fastest")
    assert re.search(r"rejected \d+ choices of kernel.*splits=1.*expected", log)
    assert len(others) == len(choices)
    assert not any("splits=1" in choice for choice in others)


def test_a_candidate_that_ends_the_context_is_named(tiny, tmp_path):
    environment = planted("fastest-address") | {"XDG_CACHE_HOME": str(tmp_path)}
    flags = ["--device", "cuda", *TUNABLE, "--cuda-tune-seconds", 3600]
    message = error("serve", tiny, *PORTS, *flags, env=environment)
    assert re.search(r"--cuda-tune-seconds 0.*trying \S+splits=1 for .*IllegalAddress", message)


def test_what_there_was_no_time_to_tune_is_reported(tiny, tmp_path):
    environment = planted() | {"XDG_CACHE_HOME": str(tmp_path)}
    flags = ["--device", "cuda", *TUNABLE, "--cuda-tune-seconds", 1e-6]
    with Server(tiny, *flags, env=environment) as server:
        assert re.search(r"\d+ shapes and batch sizes are left for the next start", server.log)


def test_a_cache_that_cannot_be_written_costs_only_time(tiny, tmp_path):
    (tmp_path / "file").touch()
    log, _, timed = tuned_start(tiny, tmp_path / "file")
    assert timed
    assert re.search("timed again at the next start.*cannot write", log)


def test_a_deterministic_gpu_is_not_tuned(tiny, tmp_path):
    assert tuned_start(tiny, tmp_path / "cache", "", "--deterministic")[1:] == ([], False)


def test_an_unknown_fast_path_is_refused(tiny):
    message = error("serve", tiny, *PORTS, "--cuda-disable", "wgmma,tma", status=2)
    assert 'graphs or cublaslt, got "tma"' in message


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("products", "every fast path off.*checking the GEMM of"),
        ("attention", "every fast path off.*checking attention"),
        ("experts", "every fast path off.*checking the experts"),
        ("packing", "the GPU decodes .* wrongly"),
    ],
)
def test_a_gpu_whose_plain_path_is_wrong_does_not_serve(tiny, fault, cause):
    shutil.copytree(FIXTURES / "models/mixtral", tiny, dirs_exist_ok=True)
    assert re.search(cause, error("serve", tiny, *PORTS, *SMALL, env=planted(fault)))


def test_a_gpu_whose_selective_head_drops_a_row_does_not_serve(tiny):
    message = error("serve", tiny, *PORTS, *SMALL, "--quantize", "int8", env=planted("threshold"))
    assert "checking the rescoring" in message


def test_a_gpu_whose_scan_picks_wrong_leaders_does_not_serve(tiny):
    """Only a large head's scan picks them."""
    config = json.loads((tiny / "config.json").read_text())
    (tiny / "config.json").write_text(json.dumps(config | {"vocab_size": 8192}))
    flags = [*PORTS, *SMALL, "--random-weights", "--quantize", "int8"]
    message = error("serve", tiny, *flags, env=planted("leaders"))
    assert re.search("the fusion of .*the rescoring", message)


def test_a_fault_that_ends_the_context_in_the_self_check_names_the_way_out(tiny):
    message = error("serve", tiny, *PORTS, *SMALL, env={"PTXSIM_FAIL_LAUNCH": "60"})
    assert re.search("--cuda-disable.*cudaErrorIllegalAddress", message)


def test_the_other_commands_are_checked_too(tiny, tmp_path):
    text = tmp_path / "text"
    text.write_text("The ferry leaves at nine, but fog often cancels the crossing. " * 20)
    on_gpu = [tiny, *UNTUNED]
    against_itself = ["--quantize", "int4", "--baseline", tiny]
    for command in (
        ["eval", *on_gpu, "--text", text, "--context", 32, "--windows", 1],
        ["eval", *on_gpu, "--text", text, "--context", 32, "--windows", 1, *against_itself],
        ["bench", *on_gpu, "--prompt-tokens", 20, "--new-tokens", 2, "--repeat", 1],
    ):
        result = run(*command, env=planted("wgmma"))
        assert (result.returncode, turned_off(result.stderr)) == (0, ["wgmma"]), result.stderr
    quantize = [
        "quantize",
        tiny,
        "--device",
        "cuda",
        "--calibration",
        text,
        "--window",
        32,
        "--eval-windows",
        0,
    ]
    quantize += ["--calibration-tokens", 64, "--output", tmp_path / "out"]
    assert "checking the GEMM of" in error(*quantize, env=planted("products"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_no_request_loads_a_kernel_captures_or_allocates(tiny, tmp_path, family):
    shutil.copytree(FIXTURES / "models" / family, tiny, dirs_exist_ok=True)
    trace = tmp_path / "trace"
    flags = [*UNTUNED, "--quantize", "int4+4", "--max-batch", 20, "--context", 256]
    kinds = [
        {"temperature": 0},
        {"top_k": 5},
        {"top_p": 0.9, "repetition_penalty": 1.2},
        {"logprobs": True, "top_logprobs": 3},
        {"allowed_token_ids": [5, 6, 7]},
        {"logit_bias": {5: 2}},
        {"format": {"regex": "[^a]+"}},
    ]
    with Server(tiny, *flags, env=planted(trace=trace)) as server:
        assert turned_off(server.log) == []
        before = trace.read_text()
        assert {"loads", "captures", "allocates"} <= set(before.split())

        def ask(fields):
            assert server.generate(prompt="Hi", max_tokens=3, **fields).token_ids

        for bits in (4, 8):
            for kind in kinds:
                ask(kind | {"weight_bits": bits})
            for length in (2, 10, 18, 40, 70, 250):
                ids = [(length + 7 * i) % 300 for i in range(length)]
                server.stub.Score(pb.ScoreRequest(tokens={"ids": ids}, weight_bits=bits))
        with ThreadPoolExecutor(20) as pool:
            for count in (3, 20):
                list(pool.map(ask, [kinds[0]] * count))
            list(pool.map(ask, [kind | {"weight_bits": bits} for kind in kinds for bits in (4, 8)]))
        assert set(trace.read_text().removeprefix(before).splitlines()) == {"replays", "waits"}


def test_loading_experts_takes_no_allocation_or_wait_for_each(tiny, tmp_path):
    def calls(experts):
        config = json.loads((FIXTURES / "models/mixtral/config.json").read_text())
        (tiny / "config.json").write_text(json.dumps(config | {"num_local_experts": experts}))
        trace = tmp_path / f"trace{experts}"
        with Server(tiny, *SMALL, "--random-weights", env=planted(trace=trace)):
            loading = trace.read_text().partition("GatherRows")[0].splitlines()
        return loading.count("allocates"), loading.count("waits")

    assert calls(40) == calls(4)


def test_a_graph_that_cannot_be_launched_costs_only_time(tiny, tmp_path):
    trigger = tmp_path / "trigger"
    with Server(tiny, *SMALL, env=planted("graph-launch", trigger=trigger)) as server:
        trigger.touch()
        assert_right_scores(server, tiny)


def test_a_batch_for_which_cublaslt_has_no_kernel_goes_to_the_fused_ones(tiny, tmp_path):
    files = {"trigger": tmp_path / "trigger", "trace": tmp_path / "trace"}
    flags = [*UNTUNED, "--max-batch", 1, "--context", 300, "--cuda-disable", "wgmma"]
    with Server(tiny, *flags, env=planted("no-algorithm", **files)) as server:
        files["trigger"].touch()
        assert_right_scores(server, tiny, prompt_tokens=270)
        assert "finds no algorithm" in files["trace"].read_text()


def test_a_fault_ends_live_requests_then_liveness_and_the_process(tiny, tmp_path):
    trigger = tmp_path / "trigger"
    with Server(tiny, *LARGE, env=planted("illegal-address", trigger=trigger)) as server:
        request = health_pb2.HealthCheckRequest(service="liveness")
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(request)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        stream = server.stream(**ENDLESS)
        assert next(stream).token_ids
        trigger.touch()
        code, message = failure(join, stream)
        assert code == "UNAVAILABLE"
        assert re.search("the device failed: .*cudaErrorIllegalAddress", message)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.wait() == 1
        assert server.lines[-1] == f"bitsift: error: {message}\n"


def test_a_kernel_that_hangs_fails_liveness_and_ends_the_process(tiny, tmp_path):
    trigger = tmp_path / "trigger"
    flags = [*SMALL, "--step-timeout-seconds", 5]
    with Server(tiny, *flags, env=planted("hang", trigger=trigger)) as server:
        assert server.get("/livez")[0] == 200
        trigger.touch()
        stream = server.stream(**ENDLESS)
        eventually(lambda: server.get("/livez")[0] == 503)
        assert failure(join, stream)[0] == "UNAVAILABLE"
        assert server.wait() == 1
        assert "a step has not ended after 5 s" in server.lines[-1]


def test_a_kernel_that_hangs_in_the_self_check_ends_the_process(tiny):
    command = ["serve", tiny, *PORTS, *SMALL, "--step-timeout-seconds", 5]
    assert "a step has not ended" in error(*command, env=planted("wgmma-hang"))


def test_a_device_that_is_too_small_is_named_at_the_start(tiny):
    message = error(
        "serve", tiny, *PORTS, *SMALL, "--kv-cache-mb", 64, env={"PTXSIM_MEMORY_MB": "48"}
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
