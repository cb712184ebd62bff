"""gpu-check with the real gpu_bench, under ptxsim."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from gpu_check_harness import ROOT, TIMEOUT, Bundle, wait_until
from harness import PROGRAM

pytestmark = pytest.mark.skipif(
    "ptxsim" not in os.environ.get("LD_LIBRARY_PATH", ""), reason="it needs ptxsim"
)
BUILD = Path(PROGRAM).parent
GPU_BENCH = BUILD / "tests/bench/gpu_bench/gpu_bench"


@pytest.fixture
def bundle(tmp_path):
    made = Bundle(tmp_path)
    (made.root / "bin/gpu_bench").symlink_to(GPU_BENCH)
    made.environment["PTXSIM_ARCH"] = "90"
    return made


def gpu_bench(folder, specs, **variables):
    file = folder / "cases"
    file.write_text("".join(json.dumps(spec) + "\n" for spec in specs))
    environment = os.environ | {"PTXSIM_ARCH": "90"} | variables
    output = subprocess.check_output([GPU_BENCH, file], env=environment, timeout=TIMEOUT)
    return [json.loads(line) for line in output.splitlines()]


def product(tokens, rows=128, columns=1024, most_error=6 * 2**-11, seconds=0, **gpu):
    shape = {"rows": [rows], "columns": columns, "tokens": tokens, "format": "int4g128"}
    limits = {"seconds": seconds, "most_error": most_error}
    return {"kind": "product", "product": shape, "tokens": tokens, "gpu": gpu, **limits}


def tile_of(result):
    """As a candidate's name starts."""
    kernel = result["launches"][-1]["kernel"]
    return "".join(re.match(r"(\w+)Gemm<.*?(\d+)(?:, \d)?> ?>?$", kernel).groups()).lower()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_killed_run_leaves_its_results_and_no_process(bundle, number):
    with bundle.start("ceilings", "sweep") as check:
        wait_until(lambda: bundle.lines("ceilings"))
        before = bundle.lines("ceilings")
        check.send_signal(number)
        check.communicate(timeout=TIMEOUT)
    assert check.returncode != 0
    wait_until(lambda: not bundle.processes())
    assert before.items() <= bundle.lines("ceilings").items()
    assert before["dram_read/1x1"]["status"] == "passed"


def test_a_fault_on_the_device_costs_only_its_own_line(bundle):
    # Each case has two launches, so the second of every process fails.
    only = "ceilings/(l2_latency|launch|fence)"
    assert bundle.run("ceilings", "--only", only, PTXSIM_FAIL_LAUNCH="4")[0] == 1
    assert bundle.not_passed("ceilings") == {"launch": "failed"}
    assert "cudaErrorIllegalAddress" in bundle.lines("ceilings")["launch"]["reason"]
    assert bundle.lines("ceilings")["fence"]["ns"] > 0


def test_a_case_of_each_kind_passes(bundle):
    only = [
        "kernels/(llama_out/.*/1$|.*attention/1x1@|.*experts|.*greedy|dequantize)",
        "correctness/llama/(same_bits_without_overlap|repeats|cpu)",
        "models/llama/(requests/1x128|step/1x1@128/top_p)",
    ]
    stages = [pattern.split("/")[0] for pattern in only]
    status, console = bundle.run(*stages, "--only", "|".join(only))
    assert status == 0, console
    assert [len(bundle.lines(stage)) for stage in stages] == [12, 3, 2]


def test_counts_are_compared_with_the_folder_s_profile(bundle):
    case, logit_bytes = "llama_sample/greedy/1", 4 * 128256 + 16 * 501  # with the slices' summaries
    kernels = [{"dram__bytes_read.sum": 2 * logit_bytes}]
    profile = {"stage": "profile", "case": case, "status": "passed", "kernels": kernels}
    bundle.out.mkdir()
    (bundle.out / "results.jsonl").write_text(json.dumps(profile) + "\n")
    assert bundle.run("counts", "--only", case)[0] == 0
    ratios = bundle.lines("counts")[case]["gpu_over_ptxsim"]
    assert ratios["dram__bytes_read.sum"] == pytest.approx(2, rel=0.01)


def test_the_sweep_runs_and_prints_each_of_the_tuner_s_candidates(bundle):
    status, console = bundle.run("sweep", "--only", "llama_down/.*/(8|65)")
    assert status == 0, console
    candidates = [one for line in bundle.lines("sweep").values() for one in line["candidates"]]
    assert {one["name"].split("/")[0] for one in candidates} == {
        *("smallbatch8", "hopper64", "hopper128", "cublas")
    }
    for one in candidates:
        assert f"us  {one['name']}" in console
        assert one["name"] == "cublas" or tile_of(one) == one["name"].split("/")[0]


def test_forced_choices_stay_within_the_scratch_memory(tmp_path):
    """ptxsim stops at the first byte past an allocation."""
    specs = [
        product(65, kernel="hopper", tile=128, splits=1000),
        product(17, rows=384, kernel="tiled", tile=32, splits=1000),
        product(1, rows=32, kernel="smallbatch", tile=16, splits=1000),
        product(64, kernel="hopper", tile=128),
        product(17, kernel="smallbatch", tile=16),
    ]
    results = gpu_bench(tmp_path, specs, PTXSIM_SMS="2")
    assert not any("error" in result for result in results)
    expected = ["hopper128", "tiled32", "smallbatch16", "hopper64", "hopper32"]
    assert list(map(tile_of, results)) == expected


def test_results_that_differ_are_errors(tmp_path):
    model = {"folder": str(ROOT / "tests/fixtures/models/llama"), "format": "int4"}
    model |= {"context": 32, "max_batch": 2, "step_tokens": 32}
    sides = {"model": model, "gpu": {}, "other": "cpu", "steps": [[[1, 5, 1]]]}
    specs = [product(17, activations="int8"), {"kind": "agreement", "most_error": 0, **sides}]
    for result in gpu_bench(tmp_path, specs):
        assert "differ" in result["error"]
        assert 0 < result["worst_error"] < 0.1


def test_a_timed_case_gives_its_spread(tmp_path):
    timed = product(1, rows=32, columns=128, seconds=1e-9)
    launch = {"kind": "launch", "dependent": True, "seconds": 1e-9}
    for result in gpu_bench(tmp_path, [timed, timed | {"kind": "cublas"}, launch]):
        assert 0 < result["least_us"] <= result["us"] <= result["most_us"]
