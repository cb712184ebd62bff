"""The commands, on a GGUF file and nothing else."""

import json
import shutil

import pytest
from harness import FIXTURES, Server, error, output, pb, report, user

FOLDER = FIXTURES / "gguf/qwen2"
SHARD = FOLDER / "model-00002-of-00003.gguf"
# Its tags are typed "normal", and its template has no BOS token.
CHAT = FIXTURES / "gguf/chat/model.gguf"
CHAT_TRUTH = json.loads((CHAT.parent / "expected.json").read_text())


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


def test_a_chat_starts_and_ends_as_in_llama_cpp():
    with Server(CHAT) as server:
        ids = server.stub.Tokenize(pb.TokenizeRequest(chat=user("Hello"))).ids
        assert list(ids) == CHAT_TRUTH["chat"]
        for token in CHAT_TRUTH["endings"]:
            reply = server.generate(chat=user("Hello"), max_tokens=2, logit_bias={token: 100})
            assert (reply.text, reply.finish_reason) == ("", pb.FINISH_REASON_STOP)
            assert (list(reply.token_ids), reply.usage.prompt_tokens) == ([token], len(ids))
        reply = server.generate(prompt="<s>Hello", max_tokens=1)
        assert reply.usage.prompt_tokens == len(CHAT_TRUTH["prompt"])


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_one_bos_token_with_another_template_and_after_quantizing(tmp_path, start):
    output("quantize", CHAT, "--output", tmp_path / "folder", "--method", "none")
    template = tmp_path / "template.jinja"
    template.write_text(start + (tmp_path / "folder/chat_template.jinja").read_text())
    for model in (CHAT, tmp_path / "folder"):
        with Server(model, "--chat-template", template) as server:
            ids = server.stub.Tokenize(pb.TokenizeRequest(chat=user("Hello"))).ids
            assert list(ids) == CHAT_TRUTH["chat_with_bos" if start else "chat"]


def test_a_safetensors_folder_leaves_the_bos_token_to_its_template(tiny):
    """As `transformers` does, which also gives a prompt that spells the token a second."""
    shutil.copytree(FIXTURES / "text/llama2", tiny, dirs_exist_ok=True)
    (tiny / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with Server(tiny) as server:
        assert 1 not in server.stub.Tokenize(pb.TokenizeRequest(chat=user("Hello"))).ids
        assert list(server.stub.Tokenize(pb.TokenizeRequest(text="<s>a")).ids[:2]) == [1, 1]


def test_every_scored_window_starts_with_the_bos_token(tmp_path):
    truth = CHAT_TRUTH["windows"]
    text = tmp_path / "text"
    text.write_text(truth["text"])
    exact = ("--device", "reference", "--kv-cache", "f32")
    scored = report("eval", CHAT, "--text", text, "--context", truth["width"], *exact)
    assert scored["windows"] == truth["count"]
    assert scored["perplexity"] == pytest.approx(truth["perplexity"], rel=1e-4)
    flags = ("--method", "none", "--eval-text", text, "--window", truth["width"], "--device", "cpu")
    made = report("quantize", CHAT, "--output", tmp_path / "out", *flags)
    assert made["baseline_perplexity"] == pytest.approx(truth["perplexity"], rel=1e-3)


def test_does_not_quantize_twice():
    assert "already quantized" in error("inspect", SHARD, "--quantize", "int3")
