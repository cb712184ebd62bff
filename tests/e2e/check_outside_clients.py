"""Runs the outside programs that are too heavy for CI against a real model.

Usage: pytest -s tests/e2e/check_outside_clients.py

Their requirements clash, so install each in an environment of its own, with its `bin` on the PATH:
`perf-analyzer`, `aiperf`, and `lm-eval[api]` with `transformers`. KSERVE_PYTHON has `kserve`.
"""

import json
import os
import re
import statistics

import pytest
from harness import ROOT, SMOL, Server, check, pb, report

KSERVE_PROGRAM = """
import asyncio, sys
from kserve import InferenceGRPCClient, InferInput, InferRequest

async def main(address, model):
    client = InferenceGRPCClient(address)
    assert await client.is_server_live() and await client.is_server_ready()
    assert await client.is_model_ready(model)
    text = InferInput("text_input", [1], "BYTES", data=["1, 2,"])
    response = await client.infer(InferRequest(model, [text], parameters={"max_tokens": 8}))
    print(response.outputs[0].as_numpy()[0].decode(), end="")

asyncio.run(main(*sys.argv[1:]))
"""


def test_kserve(smol):
    text = check(os.environ["KSERVE_PYTHON"], "-c", KSERVE_PROGRAM, smol.address, SMOL)
    assert text == "1, 2," + smol.generate(prompt="1, 2,", max_tokens=8).text


def test_perf_analyzer(smol, tmp_path):
    inputs = {"data": [{"text_input": ["Once upon a time"], "stream": [True]}]}
    (tmp_path / "inputs.json").write_text(json.dumps(inputs))
    flags = f"-m {SMOL} -i grpc -u {smol.address} --async --streaming --request-count 20"
    said = check("perf_analyzer", *flags.split(), "--input-data", tmp_path / "inputs.json")
    print(said.splitlines()[-1])
    assert re.search(r"throughput: [1-9]", said)
    assert smol.metric("bitsift_requests_total", method="ModelStreamInfer", code="OK") >= 20


def test_lm_eval_gets_the_log_likelihoods_of_score(smol, tmp_path):
    words = (ROOT / "LICENSE").read_text().split()
    cuts = [(words[at : at + 30], words[at + 30 : at + 35]) for at in range(0, 1000, 50)]
    documents = [{"start": " ".join(start), "end": " " + " ".join(end)} for start, end in cuts]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, documents)))
    task = {
        "task": "licence",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "start",
        "doc_to_target": "end",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "licence.yaml").write_text(json.dumps(task))
    check(
        *("lm_eval", "--model", "local-completions", "--tasks", "licence", "--batch_size", "4"),
        *("--model_args", f"model={SMOL},base_url={smol.url}/v1/completions", "--log_samples"),
        *("--include_path", tmp_path, "--output_path", tmp_path / "results"),
    )
    (samples,) = tmp_path.glob("results/*/samples_*.jsonl")
    samples = [json.loads(line) for line in samples.read_text().splitlines()]
    assert len(samples) == len(documents)
    for sample in samples:
        start, end = sample["doc"]["start"], sample["doc"]["end"]
        skipped = len(smol.stub.Tokenize(pb.TokenizeRequest(text=start)).ids) - 1
        expected = sum(smol.stub.Score(pb.ScoreRequest(prompt=start + end)).logprobs[skipped:])
        assert float(sample["filtered_resps"][0][0]) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def apart():
    """A server on cores of its own, as aiperf keeps one busy and would slow what it measures."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:-1])
    with Server(SMOL, "--quantize", "int8", "--context", 512) as server:
        os.sched_setaffinity(0, cores[-1:])
        yield server
    os.sched_setaffinity(0, cores)


def test_aiperf_measures_what_loadtest_does(apart, tmp_path):
    ratios = []
    for seed in range(3):
        load = "--concurrency 8 --requests 48 --prompt-tokens 128 --new-tokens 64"
        ours = report("loadtest", "--server", apart.address, *load.split())["tokens_per_s"]
        load = f"--concurrency 8 --request-count 48 --isl 128 --osl 64 --random-seed {seed}"
        flags = f"--model {SMOL} --url {apart.url} --endpoint-type completions --streaming {load}"
        flags += " --extra-inputs ignore_eos:true --use-server-token-count --ui-type none"
        flags += " --no-gpu-telemetry --no-server-metrics --workers-max 1"
        check("aiperf", "profile", *flags.split(), "--artifact-dir", tmp_path / str(seed))
        results = json.loads((tmp_path / f"{seed}/profile_export_aiperf.json").read_text())
        theirs = results["output_token_throughput"]["avg"]
        print(f"aiperf {theirs:.0f}, loadtest {ours:.0f} tokens/s")
        ratios.append(theirs / ours)
    assert statistics.median(ratios) == pytest.approx(1, abs=0.1)
