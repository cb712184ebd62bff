"""The real server on loopback, under `loadtest`. It must fail no request, and then stop cleanly."""

from __future__ import annotations

import re

from gpu_check import bundle
from gpu_check.cases import FORMAT, model_folder
from gpu_check.process import Process
from gpu_check.results import Fields
from gpu_check.running import await_result, finish, run_command
from gpu_check.visit import Case, Visit

SERVE = f"--device cuda --random-weights --quantize {FORMAT} --context 512 --log-level warning"
LOOPBACK = "--grpc 127.0.0.1:0 --http off"


def parse_address(_: Case, line: str) -> Fields | None:
    match = re.search(r"listening on (127\.0\.0\.1:\d+)", line)
    return {"address": match[1]} if match else None


def serve_under_load(visit: Visit, case: Case) -> Fields:
    # Replies to random prompts repeat themselves, so n-grams would flatter the steps.
    flags = f"{SERVE} {LOOPBACK} --speculate off".split()
    folder = model_folder(visit, "llama")
    with Process([bundle.BITSIFT, "serve", folder, *flags], visit.environment) as server:
        started, ready = await_result(visit, case, server, parse_address)
        if not ready:
            return started
        load = [f"--{name}={value}" for name, value in case.spec.items()]
        client = [str(bundle.BITSIFT), "loadtest", "--json", "--server", started["address"], *load]
        report = run_command(visit, case, client).json()
        server.terminate()
        stopped = finish(visit, case, server)
    if report.get("completed", 0) < case.spec["requests"] and "unfinished" not in report:
        report.setdefault("error", "not every request was completed")
    return report | {"server_output": started.get("output", "")} | stopped.failure


def run(visit: Visit) -> None:
    names = ("concurrency", "requests", "prompt-tokens", "new-tokens")
    load = dict(zip(names, visit.pick((64, 512, 128, 128), (4, 8, 20, 4))))
    visit.run_each([Case("llama", load, seconds=60)], lambda case: serve_under_load(visit, case))
