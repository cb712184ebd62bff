"""How gpu-check bears failures and signals, with stand-ins for the programs that need a GPU."""

import json
import os
import re
import signal
import sys
import tarfile

import pytest
from gpu_check_harness import ROOT, TIMEOUT, Bundle, wait_until, write_program

sys.path.append(str(ROOT / "tests/bench"))
from gpu_check.results import Results  # noqa: E402
from gpu_check.running import run_batch, write_specs  # noqa: E402
from gpu_check.stages import RUNS, STAGES  # noqa: E402
from gpu_check.visit import Case, Visit  # noqa: E402

# A case whose line matches the pattern in CRASH, HANG or WRONG does that.
GPU_BENCH = """
import json, os, re, signal, sys
for line in open(sys.argv[1]):
    matches = lambda name: re.search(os.environ.get(name, "^$"), line.strip())
    if matches("CRASH"):
        print("an illegal address", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if matches("HANG"):
        # As bad a child as there can be: it has left the process group, and ignores signals.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
            open(sys.argv[0] + ".hangs", "w")
        signal.pause()
    kind = json.loads(line).get("kind")
    result = {"us": 12.0 if kind == "cublas" else 5.0}
    if kind == "device":
        result = {"description": "a stand-in", "architecture": 90, "multiprocessors": 132,
                  "l2_bytes": 50 << 20, "memory_bytes": 79 << 30}
    print(json.dumps(result | ({"error": "wrong"} if matches("WRONG") else {})), flush=True)
"""

# After Fails, the process is no use, as after a fault on a GPU.
GPU_TEST = """
import os, sys
names = ["Fails", "Crashes", "Skips", *(f"Passes/{i}" for i in range(40))]
if "--gtest_list_tests" in sys.argv:
    print("Running main() from gmock_main.cc", "All/Suite.", sep="\\n")
    print(*(f"  {name}  # GetParam() = 1" for name in names), sep="\\n")
    sys.exit()
broken = False
for name in sys.argv[-1].split("=")[1].split(":"):
    print("[ RUN      ]", name, flush=True)
    if "Crashes" in name:
        os._exit(70)
    broken |= "Fails" in name
    if broken:
        print(f"Expected 1\\n[  FAILED  ] {name}, where GetParam() = 1 (0 ms)", flush=True)
    else:
        print("[  SKIPPED ]" if "Skips" in name else "[       OK ]", name, "(0 ms)", flush=True)
sys.exit(broken)
"""

SANITIZER = """
import os, sys
if "racecheck" in sys.argv and '"experts"' in open(sys.argv[-1]).read():
    sys.exit("========= Error: Race reported")
os.execv(sys.argv[-2], sys.argv[-2:])
"""

# The table has the form that Nsight Compute 2025.3 prints.
NCU = """
import os, sys
if "--import" in sys.argv:
    print('"ID","Kernel Name","device__attribute_ecc_enabled","dram__bytes_read.sum"')
    print('"","","","byte"')
    print('"0","Narrow<8, 1>(int)","1","1,234,567"')
    sys.exit()
open(sys.argv[sys.argv.index("--export") + 1], "w").write("a report")
os.execv(sys.argv[-2], sys.argv[-2:])
"""


@pytest.fixture
def bundle(tmp_path):
    made = Bundle(tmp_path)
    write_program(made.root / "bin/gpu_bench", GPU_BENCH)
    return made


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_killed_run_leaves_its_results_and_no_process(bundle, number, send):
    with bundle.start("ceilings", "kernels", HANG='"dependent": true') as check:
        wait_until((bundle.root / "bin/gpu_bench.hangs").exists)
        wait_until(lambda: "launch" in bundle.lines("ceilings"))
        before = bundle.lines("ceilings")
        assert len(bundle.processes()) >= 3
        send(check.pid, number)
        check.communicate(timeout=TIMEOUT)
    if number == signal.SIGKILL:
        wait_until(lambda: not bundle.processes())
    else:
        assert check.returncode == 128 + number
        assert bundle.lines("ceilings")["dependent_launch"]["status"] == "unfinished"
    assert not bundle.processes()
    assert before.items() <= bundle.lines("ceilings").items()
    assert before["dram_read/1x1"]["us"] == 5
    assert not bundle.lines("kernels")


def test_a_benchmark_that_crashes_or_is_wrong_costs_only_its_own_line(bundle):
    status, console = bundle.run("ceilings", CRASH='"dependent": false', WRONG='"atomic": true')
    assert status == 1
    assert bundle.not_passed("ceilings") == {"launch": "failed", "atomic": "failed"}
    lines = bundle.lines("ceilings")
    assert lines["launch"]["reason"] == "exit status 137: an illegal address"
    assert lines["dependent_launch"]["us"] == 5
    assert "ceilings/bf16_gemm us=12" in console


def test_a_benchmark_that_hangs_costs_only_its_own_line(bundle, tmp_path):
    visit = Visit(Results(bundle.out), tmp_path, os.environ | {"HANG": "second"}, stage="any")
    limits = {"first": TIMEOUT, "second": 0.2, "third": TIMEOUT}
    cases = [Case(name, {"kind": name}, seconds) for name, seconds in limits.items()]
    run_batch(visit, cases, lambda rest: [bundle.root / "bin/gpu_bench", write_specs(visit, rest)])
    assert list(bundle.lines("any")) == list(limits)
    assert bundle.not_passed("any") == {"second": "failed"}
    assert not bundle.processes()


def test_a_stage_that_breaks_or_runs_out_of_time_does_not_stop_the_run(bundle):
    # There is no folder of tests.
    assert bundle.run("tests", "ceilings")[0] == 1
    assert bundle.not_passed("tests") == {"all": "failed"}
    assert bundle.lines("ceilings") and not bundle.not_passed("ceilings")
    assert bundle.run("ceilings", "--seconds", "1e-9")[0] == 1
    assert set(bundle.not_passed("ceilings").values()) == {"unfinished"}


def test_each_test_has_its_own_verdict(bundle):
    write_program(bundle.root / "tests/gpu_test", GPU_TEST)
    assert bundle.run("tests")[0] == 1
    assert bundle.not_passed("tests") == {
        "All/Suite.Fails": "failed",
        "All/Suite.Crashes": "failed",
        "All/Suite.Skips": "skipped",
    }
    assert len(bundle.lines("tests")) == 43
    assert "Expected 1" in bundle.lines("tests")["All/Suite.Fails"]["output"]


def test_targets_need_only_their_own_lines(bundle):
    one_product = r'"rows": \[14336, 14336\].*"tokens": 8, "most_error"'
    assert bundle.run("kernels", "--only", "(int4g128|cublaslt)/", CRASH=one_product)[0] == 1
    assert bundle.not_passed("kernels") == {"llama_up/int4g128/8": "failed"}
    targets = bundle.lines("targets")
    assert "over_cublaslt/8" not in targets
    assert targets["over_cublaslt/1"].items() >= {"value": 2.4, "target": 3, "met": False}.items()
    assert targets["over_cublaslt/64"]["met"]


def test_a_sanitizer_s_finding_has_its_own_line(bundle):
    write_program(bundle.tools / "compute-sanitizer", SANITIZER)
    assert bundle.run("sanitizers", "--only", "experts|step")[0] == 1
    assert len(bundle.lines("sanitizers")) == 6
    assert bundle.not_passed("sanitizers") == {"racecheck/qwen_experts/40": "failed"}


def test_a_profile_brings_its_counters_and_its_report(bundle):
    write_program(bundle.tools / "ncu", NCU)
    assert bundle.run("profile", "--only", "_sample/")[0] == 0
    assert bundle.lines("profile")["llama_sample/greedy/1"]["kernels"] == [
        {"ID": "0", "Kernel Name": "Narrow<8, 1>(int)", "dram__bytes_read.sum": 1234567}
    ]
    with tarfile.open(bundle.out / "reports.tar") as reports:
        assert len(reports.getnames()) == 2


def test_tools_that_refuse_the_device_are_skipped(bundle):
    for tool in ("ncu", "compute-sanitizer"):
        write_program(bundle.tools / tool, "raise SystemExit('Device not supported')")
    assert bundle.run("sanitizers", "profile")[0] == 0
    for stage in ("sanitizers", "profile"):
        assert bundle.not_passed(stage) == {"all": "skipped"}
        assert "Device not supported" in bundle.lines(stage)["all"]["output"]


def test_the_cpu_is_measured_even_if_the_gpu_does_not_open(bundle):
    for program in ("bitsift", "machine_limits"):
        write_program(bundle.root / "bin" / program, f"print({json.dumps({'ran': True})!r})")
    assert bundle.run("second", "--only", "cpu/limits", CRASH="device")[0] == 1
    assert bundle.not_passed("device") == {"open": "failed"}
    assert [line["spec"]["threads"] for line in bundle.lines("cpu").values()] == [2, 4, 8, 16]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["third"], "there is no stage third"),
        (["--only", "("], "unterminated subpattern"),
        (["--seconds", "0"], "above 0"),
        (["ceilings", "--only", "nothing"], "matches no case"),
    ],
)
def test_bad_arguments_are_named(bundle, arguments, message):
    status, console = bundle.run(*arguments)
    assert status != 0
    assert message in console


def test_each_run_fits_nine_minutes_as_the_docs_divide_them():
    docs = (ROOT / "docs/contributors/gpu-check.md").read_text()
    documented = re.findall(r"^\| (first|second) \| `(\w+)` \| (\d+) \|", docs, re.MULTILINE)
    assert documented == [(r, n, str(STAGES[n].seconds)) for r in RUNS for n in RUNS[r]]
    for names in RUNS.values():
        assert sum(STAGES[name].seconds for name in names) <= 530
