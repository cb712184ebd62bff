"""The commands, on a GGUF file and nothing else."""

import json

import pytest
from harness import FIXTURES, Server, error, pb, report, user

FOLDER = FIXTURES / "gguf/qwen2"
SHARD = FOLDER / "model-00002-of-00003.gguf"


def test_serves_a_file_with_its_own_tokenizer_and_template():
    model = FIXTURES / "gguf/granitemoe/model.gguf"
    expected = json.loads((model.parent / "expected.json").read_text())
    text, ids = expected["encodings"][0]
    with Server(model, "--device", "reference", "--kv-cache", "f32") as server:
        assert list(server.stub.Tokenize(pb.TokenizeRequest(text=text)).ids) == ids
        request = pb.ScoreRequest(tokens={"ids": expected["tokens"]})
        logprobs = server.stub.Score(request).logprobs
        assert list(logprobs) == pytest.approx(expected["logprobs"], abs=1e-4)
        reply = server.generate(chat=user("Hello"), max_tokens=5, ignore_eos=True)
        assert len(reply.token_ids) == 5


def test_inspect_eval_and_bench_take_a_file_or_its_folder(tmp_path):
    tensors = report("inspect", FIXTURES / "gguf/llama/model.gguf")["tensors"]
    assert {"Q2_K", "Q6_K", "IQ4_XS", "MXFP4"} < {tensor["stored"] for tensor in tensors}
    text = tmp_path / "text"
    text.write_text("The server reads a model from the disk.\n")
    result = report("eval", FOLDER, "--device", "cpu", "--text", text, "--baseline", SHARD)
    assert result["perplexity"] == pytest.approx(result["baseline_perplexity"])
    flags = ["--device", "cpu", "--prompt-tokens", 8, "--new-tokens", 2]
    assert report("bench", SHARD, *flags)["model"] == str(SHARD)


def test_does_not_quantize_twice():
    assert "already quantized" in error("inspect", SHARD, "--quantize", "int3")
