"""Requests that read only a part of the weights, on a real model."""

import math
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import FIXTURES, SMOL, Server, error, pb, report, user

TEXT = "The café by the river opens at nine. It serves tea, bread and soup until the evening."
QUESTION = user("What is the capital of France?")


@pytest.fixture(scope="module")
def planes():
    with Server(SMOL, "--quantize", "int4+4", "--kv-cache", "int8", "--context", 512) as server:
        yield server


def test_both_precisions_share_a_batch_but_no_prefix(planes):
    def ask(bits):
        return planes.generate(chat=QUESTION, max_tokens=12, logprobs=True, weight_bits=bits)

    eight, four = ask(8), ask(4)
    assert "Paris" in eight.text and "Paris" in four.text
    assert eight.logprobs[0] != four.logprobs[0]
    assert four.usage.cached_tokens == 0
    with ThreadPoolExecutor(4) as pool:
        again = list(pool.map(ask, [4, 8, 4, 8]))
    assert [reply.logprobs for reply in again] == [four.logprobs, eight.logprobs] * 2
    assert all(reply.usage.cached_tokens > 0 for reply in again)


def test_score_and_eval_take_the_precision(planes, tmp_path):
    text = tmp_path / "text"
    text.write_text(TEXT + "\n")
    logprobs = planes.stub.Score(pb.ScoreRequest(prompt=TEXT + "\n", weight_bits=4)).logprobs
    flags = ["--device", "cpu", "--quantize", "int4+4", "--kv-cache", "int8", "--weight-bits", 4]
    perplexity = report("eval", SMOL, *flags, "--text", text)["perplexity"]
    assert perplexity == pytest.approx(math.exp(-statistics.mean(logprobs)), rel=1e-4)


def test_the_selective_head_writes_what_the_whole_one_does(planes):
    for sampling in ({"temperature": 0}, {"top_k": 20, "seed": 1}):
        fields = {"prompt": TEXT, "max_tokens": 24, "ignore_eos": True, **sampling}
        whole = planes.generate(logprobs=True, **fields)
        assert planes.generate(**fields).token_ids == whole.token_ids


def test_a_reply_has_only_allowed_tokens(planes):
    ids = planes.stub.Tokenize(pb.TokenizeRequest(text=" Rome Paris London")).ids
    reply = planes.generate(prompt="The capital of France is", max_tokens=3, allowed_token_ids=ids)
    assert reply.text.startswith(" Paris")
    assert set(reply.token_ids) <= set(ids)


@pytest.mark.parametrize("field", [{"weight_bits": 5}, {"allowed_token_ids": [49152]}])
def test_names_a_bad_field(planes, field):
    with pytest.raises(grpc.RpcError) as failure:
        planes.generate(prompt="a", **field)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert next(iter(field)) in failure.value.details()


def test_eval_checks_the_head(tiny):
    command = ["eval", tiny, "--device", "cpu", "--text", __file__, "--context", 99, "--check-head"]
    assert report(*command, "--quantize", "nf4")["head_agreement"] == {"greedy": 1, "top_k": 1}
    assert "needs a selective one" in error(*command)


def test_inspect_gives_the_size_of_the_heads_copy():
    assert report("inspect", SMOL)["head_copy_bytes"] == 49152 * (576 * 9 // 16 + 4)
    for flags in (["--full-head"], ["--quantize", "int4"]):
        assert report("inspect", SMOL, *flags)["head_copy_bytes"] == 0


def test_serves_a_mixture_of_experts(tmp_path):
    shutil.copytree(FIXTURES / "models/qwen3_moe", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "text/tiny", tmp_path, dirs_exist_ok=True)
    with Server(tmp_path, "--quantize", "fp6") as server:
        assert len(server.generate(prompt="Hello", max_tokens=5, ignore_eos=True).token_ids) == 5
    assert "only a GPU" in error(
        "serve", tmp_path, "--device", "cpu", "--grpc", "127.0.0.1:0", "--expert-cache-mb", 1
    )
