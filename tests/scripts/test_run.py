"""What scripts/run and .ci/run decide, in a copy where CMake and the machine's tools are mocks."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def mock(path, script):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{script}\n")
    Path(path).chmod(0o755)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    for folder in ("scripts", ".ci"):
        shutil.copytree(ROOT / folder, tmp_path / "bitsift" / folder)
    monkeypatch.chdir(tmp_path / "bitsift")
    monkeypatch.setenv("PATH", f"{Path('mocks').resolve()}:{os.environ['PATH']}")
    for variable in ("CI", "CUDAARCHS", "CUDACXX"):
        monkeypatch.delenv(variable, raising=False)
    mock("mocks/dpkg-query", "echo installed")
    mock("mocks/cmake", 'echo "$@" >>cmake.log')
    mock("mocks/nvcc", "")
    mock("mocks/nvidia-smi", "echo No devices were found; exit 6")
    mock("build-native/bitsift", "echo native")


def run(program):
    return subprocess.run([program], capture_output=True, text=True, check=True)


def configured():
    return Path("cmake.log").read_text().splitlines()[0].split()


def test_without_a_gpu_nvcc_is_not_used():
    assert "CUDAARCHS" in run("scripts/run").stderr
    assert configured()[:3] == ["--preset", "native", "-DBITSIFT_CUDA=OFF"]


@pytest.mark.parametrize(
    ("gpus", "option"),
    [
        ("8.6", "-DCMAKE_CUDA_ARCHITECTURES=86-real"),
        ("12.0 9.0 7.5 9.0", "-DCMAKE_CUDA_ARCHITECTURES=90a-real;120-real"),
        ("7.5", "-DBITSIFT_CUDA=OFF"),
    ],
)
def test_the_build_is_for_the_gpus_that_are_there(gpus, option):
    mock("mocks/nvidia-smi", f"printf '%s\\n' {gpus}")
    run("scripts/run")
    assert option in configured()


@pytest.mark.parametrize(
    ("wanted", "option"),
    [("80;90a", "-DCMAKE_CUDA_ARCHITECTURES=80;90a"), ("", "-DBITSIFT_CUDA=OFF")],
)
def test_cudaarchs_wins_over_the_gpus(monkeypatch, wanted, option):
    mock("mocks/nvidia-smi", "echo 8.9")
    monkeypatch.setenv("CUDAARCHS", wanted)
    run("scripts/run")
    assert option in configured()


@pytest.mark.parametrize(
    ("tests", "built", "expected"),
    [
        (None, False, "native"),
        ("OFF", True, "native"),
        ("ON", False, "native"),
        ("ON", True, "own"),
    ],
)
def test_build_has_a_program_and_keeps_the_one_for_the_tests(tests, built, expected):
    if tests:
        Path("build").mkdir()
        Path("build/CMakeCache.txt").write_text(f"BITSIFT_TESTS:BOOL={tests}\n")
    if built:
        mock("build/bitsift", "echo own")
    assert run("scripts/run").stdout == "native\n"
    assert run("build/bitsift").stdout == f"{expected}\n"


@pytest.mark.parametrize("missing", ["ptxsim", "CUDA"])
def test_only_ci_must_run_the_simulated_tests(monkeypatch, missing):
    for script in ("setup", "lint", "test", "test-arm64", "soak"):
        mock(f"scripts/{script}", "")
    if missing != "ptxsim":
        mock("../shared/ptxsim/run", "exit 1")
    Path("build").mkdir()
    Path("build/compile_commands.json").write_text("" if missing == "CUDA" else '"a.cu"')
    verdict = run(".ci/run").stdout.splitlines()[-1]
    assert "skipped" in verdict and missing in verdict

    monkeypatch.setenv("CI", "true")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(".ci/run")
    assert "may not be skipped" in failure.value.stderr


@pytest.mark.parametrize("failing", [None, "80", "89", "90", "lint", "arm64"])
def test_ci_fails_with_any_job_that_it_runs_in_the_background(failing):
    for script in ("setup", "test", "soak"):
        mock(f"scripts/{script}", "")
    mock("scripts/lint", f"test {failing} != lint")
    mock("scripts/test-arm64", f"test {failing} != arm64")
    mock("../shared/ptxsim/run", f'test "$PTXSIM_ARCH" != {failing}')
    Path("build").mkdir()
    Path("build/compile_commands.json").write_text('"a.cu"')
    for report in ("counts", "sm_80", "sm_90"):
        Path(f"build/gpu-{report}.xml").touch()
    assert subprocess.run([".ci/run"]).returncode == (1 if failing else 0)
