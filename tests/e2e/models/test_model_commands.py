"""`bench`, `eval` and `inspect`, and the command line itself."""

import math
import shutil
import statistics

import pytest
from harness import FIXTURES, SMOL, Server, error, output, pb, report

CPU = ["--device", "cpu"]
SHORT_BENCH = [*CPU, "--prompt-tokens", 20, "--new-tokens", 4]
TEXT = "The café by the river opens at nine.\nIt serves tea, bread and soup until the evening.\n"


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


def test_help_lists_every_command():
    for command in ("serve", "generate", "chat", "bench", "eval", "inspect"):
        assert f"  {command} " in output("--help")
        assert f"Usage: bitsift {command}" in output(command, "--help")
    assert output("--version").startswith("bitsift 0.")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "frobnicate"),
        ("serve", "MODEL"),
        ("serve m --bogus", "--bogus"),
        ("serve m --quantize int99", "int99"),
        ("serve m --kv-cache f64", "f64"),
        ("serve m --activations int4", "f16, int8 or fp8"),
        ("serve m --cuda-kernels fast", "best or portable"),
        ("serve m --grpc 50051", "HOST:PORT"),
        ("serve m --context -1", "--context"),
        ("serve m --memory-fraction nan", "--memory-fraction"),
        ("serve m --memory-fraction 0.5 --kv-cache-mb 9", "--kv-cache-mb"),
        ("bench m --streams 0", "--streams"),
        ("bench m --threads 2x", "--threads"),
        ("eval m", "--text"),
        ("generate hi --server localhost", "HOST:PORT"),
        ("generate hi --temperature nan", "--temperature"),
        ("generate hi --temperature -5", "--temperature"),
    ],
)
def test_names_a_bad_argument(arguments, cause):
    assert cause in error(*arguments.split(), status=2)


def test_names_the_first_argument_that_makes_no_sense(tiny):
    assert "unknown option --quantise" in error("inspect", tiny, "--quantise", "int4", status=2)
    assert '"is"; text with spaces needs quotes' in error("generate", "why", "is", "it", status=2)


def test_only_a_gpu_takes_8_bit_activations_and_the_other_gpu_flags_do_no_harm(tiny):
    assert "only a GPU" in error("bench", tiny, *CPU, "--activations", "int8")
    flags = ["--deterministic", "--cuda-kernels", "portable", "--activations", "f16"]
    assert report("bench", tiny, *SHORT_BENCH, *flags)["device"] == "cpu"


def test_names_an_unknown_device(tiny):
    assert "tpu" in error("bench", tiny, "--device", "tpu")


def test_bench_needs_only_a_config_for_random_weights(tmp_path):
    shutil.copy(FIXTURES / "models/qwen3/config.json", tmp_path)
    flags = ["--random-weights", "--quantize", "int4", "--streams", 3, "--repeat", 5]
    result = report("bench", tmp_path, *SHORT_BENCH, *flags)
    assert (result["device"], result["format"], result["streams"]) == ("cpu", "int4g32", 3)
    for phase in ("prefill", "decode"):
        assert len(result[f"{phase}_runs"]) == 5
        assert result[f"{phase}_tokens_per_s"] == statistics.median(result[f"{phase}_runs"]) > 0


def test_bench_prints_for_people(tiny):
    assert output("bench", tiny, *SHORT_BENCH).count("tokens/s") == 2


def test_bench_can_time_only_decoding_from_the_end_of_the_prompt(tiny):
    flags = [*CPU, "--prompt-tokens", 16, "--new-tokens", 4, "--decode-only"]
    assert "Prefill" not in output("bench", tiny, *flags)
    one, many = (report("bench", tiny, *flags, "--streams", streams) for streams in (1, 8))
    assert (one["prefill_tokens_per_s"], one["prefill_runs"], one["decode_start"]) == (None, [], 16)
    step_bytes = one["decode_weight_bytes_per_step"]
    assert 0 < step_bytes <= one["weight_bytes"]
    assert many["decode_weight_bytes_per_step"] == pytest.approx(step_bytes, rel=0.03)


def test_bench_refuses_more_than_the_context(tiny):
    assert "context" in error("bench", tiny, *CPU, "--prompt-tokens", 1_000_000)


def test_eval_agrees_with_score_on_a_real_model(text):
    with Server(SMOL, "--quantize", "int8") as server:
        logprobs = server.stub.Score(pb.ScoreRequest(prompt=TEXT)).logprobs
    result = report("eval", SMOL, *CPU, "--quantize", "int8", "--text", text, "--baseline", SMOL)
    assert result["tokens"] == len(logprobs)
    assert result["perplexity"] == pytest.approx(math.exp(-statistics.mean(logprobs)), rel=1e-4)
    assert 0 < result["kl"] < 0.05
    assert 0.8 < result["top1_agreement"] <= 1


def test_eval_cuts_windows_and_finds_a_model_equal_to_itself(tiny, text):
    command = ["eval", tiny, *CPU, "--text", text, "--context", 8, "--windows", 3]
    assert report(*command)["kl"] is None
    result = report(*command, "--baseline", tiny)
    assert (result["tokens"], result["kl"], result["top1_agreement"]) == (21, 0, 1)
    assert f"{result['perplexity']:.4f}" in output(*command)


def test_eval_refuses_a_baseline_with_another_tokenizer(tiny, text):
    assert "other ids" in error("eval", tiny, *CPU, "--text", text, "--baseline", SMOL)


def test_eval_reads_files_as_editors_save_them(tiny, text):
    command = ["eval", tiny, *CPU, "--text", text]
    expected = report(*command)
    for same in ("\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.rstrip(), TEXT + "\n \n"):
        text.write_bytes(same.encode())
        assert report(*command) == expected
    for encoding, cause in [("utf-16", "UTF-16"), ("utf-16-le", "UTF-16"), ("latin-1", "line 1")]:
        text.write_bytes(TEXT.encode(encoding))
        assert cause in error(*command)


def test_eval_refuses_a_text_that_is_empty_or_missing(tiny, text):
    text.write_bytes(b"")
    assert "is blank" in error("eval", tiny, *CPU, "--text", text)
    text.unlink()
    assert str(text) in error("eval", tiny, *CPU, "--text", text)


def test_inspect_adds_up_a_real_model():
    stored = report("inspect", SMOL)
    assert stored["parameters"] == 134_515_008
    assert stored["bits_per_weight"] == pytest.approx(16, abs=0.1)

    packed = report("inspect", SMOL, "--quantize", "int4")
    formats = {tensor["name"]: tensor["format"] for tensor in packed["tensors"]}
    assert formats["model.layers.0.mlp.up_proj.weight"] == "int4g32"
    assert formats["model.embed_tokens.weight"] == "int4+4g32"
    assert packed["bytes"] == sum(tensor["bytes"] for tensor in packed["tensors"])
    assert 5 < packed["bits_per_weight"] < 6
    assert "model.embed_tokens.weight" in output("inspect", SMOL)
