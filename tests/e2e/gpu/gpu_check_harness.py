"""A bundle like that of scripts/bundle, with the programs that a test chooses."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
# Only turns a hang into a failure.
TIMEOUT = 300


def write_program(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{sys.executable}\n{source}")
    path.chmod(0o755)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Bundle:
    def __init__(self, folder):
        self.root, self.out, self.tools = folder / "bundle", folder / "out", folder / "tools"
        shutil.copytree(ROOT / "tests/bench/gpu_check", self.root / "gpu_check")
        shutil.copy(ROOT / "scripts/gpu-check", self.root)
        (self.root / "fixtures").symlink_to(ROOT / "tests/fixtures")
        (self.root / "VERSION").write_text("test\n")
        (self.root / "bin").mkdir()
        tarfile.open(self.root / "programs.tar.xz", "w:xz").close()
        path = os.pathsep.join([str(self.tools), str(Path(sys.executable).parent), os.defpath])
        self.environment = os.environ | {"PATH": path, "TMPDIR": str(folder)}

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [self.root / "gpu-check", self.out, *arguments],
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, **variables):
        """The exit status and the console."""
        with self.start(*arguments, **variables) as check:
            console = check.communicate(timeout=TIMEOUT)[0]
        return check.returncode, console

    def lines(self, stage):
        """By case."""
        path = self.out / "results.jsonl"
        lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return {line["case"]: line for line in lines if line["stage"] == stage}

    def not_passed(self, stage):
        lines = self.lines(stage)
        return {case: line["status"] for case, line in lines.items() if line["status"] != "passed"}

    def processes(self):
        """Those that run from this bundle."""
        found = []
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if bytes(self.root) in command.read_bytes():
                    found.append(int(command.parent.name))
            except OSError:
                continue
        return found
