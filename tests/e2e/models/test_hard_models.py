"""Real models whose outliers defeat plain rounding, which SmolLM2's do not."""

import re

import pytest
from harness import ROOT, Server, error, report, run

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"
# 0.004, or twice the 0.0057 that Pythia's own int8 weights cost on this text, with an f16 head on
# `--device reference`.
MOST_KL = {GPT2: 0.004, PYTHIA: 0.0114}


@pytest.fixture
def prose(tmp_path):
    """The flags that score 512 tokens of the licence, without its layout."""
    text = tmp_path / "text"
    text.write_text(re.sub(r"\s+", " ", (ROOT / "LICENSE").read_text()))
    return ["--device", "cpu", "--text", text, "--context", 512, "--windows", 1]


def test_gpt2_writes_the_likeliest_token_with_and_without_logprobs():
    with Server(GPT2, "--quantize", "int8") as server:
        fields = {"prompt": "The president said on Monday that the U", "max_tokens": 20}
        reply = server.generate(temperature=0, **fields)
        assert reply.text.startswith(".S.")
        assert server.generate(temperature=0, logprobs=True, **fields).text == reply.text


@pytest.mark.parametrize("model", [GPT2, PYTHIA])
@pytest.mark.parametrize("flags", [["--quantize", "int4"], []], ids=["upper plane", "copy"])
def test_the_selective_head_gives_the_whole_heads_token(model, flags, prose):
    result = report("eval", model, *prose, *flags, "--check-head")
    assert result["head_agreement"] == {"greedy": 1, "top_k": 1}


@pytest.mark.parametrize("model", [GPT2, PYTHIA])
def test_eight_bits_lose_almost_nothing(model, prose):
    result = report("eval", model, *prose, "--quantize", "int8", "--baseline", model)
    assert result["kl"] < MOST_KL[model]


def test_no_kv_cache_costs_pythia_a_percent(prose):
    def perplexity(cache):
        return report("eval", PYTHIA, *prose, "--kv-cache", cache)["perplexity"]

    exact = perplexity("f32")
    for cache in ("f16", "int8", "fp8"):
        assert perplexity(cache) < 1.01 * exact, cache


def test_pythia_says_what_it_keeps_wider(prose):
    said = run("eval", PYTHIA, *prose, "--quantize", "int8", "--kv-cache", "fp8").stderr
    assert "activations keep 16 bits" in said
    assert "where fp8 would distort attention" in said


def test_an_f16_head_does_not_hide_that_pythias_inputs_need_16_bits(prose):
    flags = ["--quantize", "int8", "--quantize-head", "f16", "--baseline", PYTHIA]
    assert report("eval", PYTHIA, *prose, *flags)["kl"] < MOST_KL[PYTHIA]


def test_a_folder_of_eight_bits_loses_almost_nothing(tmp_path, prose):
    folder = tmp_path / "out"
    recipe = ["--method", "none", "--quantize", "int8", "--rule", "layers.0=keep"]
    made = report("quantize", PYTHIA, "--device", "cpu", *recipe, "--output", folder)
    assert any("the head keeps 16 bits" in warning for warning in made["warnings"])
    assert report("eval", folder, *prose, "--baseline", PYTHIA)["kl"] < MOST_KL[PYTHIA]


def test_gpt2s_upper_planes_cost_about_as_much_as_plain_four_bits(prose):
    upper = report("eval", GPT2, *prose, "--quantize", "int4+4", "--weight-bits", 4)
    plain = report("eval", GPT2, *prose, "--quantize", "int4")
    assert upper["perplexity"] < 1.2 * plain["perplexity"]


def test_a_cache_that_no_longer_fits_names_the_layers_that_were_widened():
    sizes = ["--context", 2048, "--kv-cache-mb", 14, "--grpc", "127.0.0.1:0", "--http", "off"]
    message = error("serve", PYTHIA, "--device", "cpu", "--kv-cache", "int8", *sizes)
    assert "f16 in layers" in message
    assert "MiB of KV cache" in message
