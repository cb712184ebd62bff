"""What `inspect` foretells of memory, and what `serve` then plans."""

import json
import re
import shutil
import subprocess

import pytest
from harness import (
    FIXTURES,
    PROGRAM,
    TIMEOUT,
    Server,
    admin_pb,
    check,
    error,
    output,
    report,
    run,
)
from test_downloads import FIRST, SHARD, serve_hub

GIB = 1 << 30
PLANNED = "bitsift_model_memory_bytes"
LLAMA_8B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def inspect(*arguments):
    return report("inspect", "--device", "cpu", *arguments)


def config_only(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def limited(flag, size):
    """Runs the command that follows it under `ulimit`."""
    return ["bash", "-c", f'ulimit {flag} {size >> 10} && exec "$@"', "bash"]


@pytest.fixture
def large(tmp_path):
    return config_only(tmp_path / "large", LLAMA_8B)


@pytest.mark.parametrize(
    "model, flags",
    [
        ("models/llama", []),
        ("models/llama", ["--quantize", "int4", "--context", 200, "--max-batch", 5]),
        ("models/gemma3_text", ["--max-batch", 32]),
        ("models/qwen3_5", ["--context", 128, "--max-batch", 9, "--speculate", "ngram"]),
        ("models/granitemoe", ["--quantize", "int8", "--kv-cache-mb", 3]),
        ("mtp/glm4_moe_lite", ["--max-batch", 2, "--quantize", "int8"]),
        ("quantized/gptq_experts", []),
        ("gguf/qwen2", ["--max-batch", 3]),
    ],
)
def test_the_total_is_what_serve_plans(tmp_path, model, flags):
    folder = shutil.copytree(FIXTURES / model, tmp_path / "model")
    if not model.startswith("gguf"):
        shutil.copytree(FIXTURES / "text/tiny", folder, dirs_exist_ok=True)
    with Server(folder, *flags) as server:
        planned = server.metric(PLANNED)
    exact = inspect(folder, *flags)
    assert (exact["fits"], exact["estimated"]) == (True, False)
    assert exact["total_bytes"] == pytest.approx(planned, rel=0.02)
    if not model.startswith("gguf"):
        config = json.loads((folder / "config.json").read_text())
        estimate = inspect(config_only(tmp_path / "config", config), *flags)
        assert estimate["estimated"]
        assert estimate["total_bytes"] == pytest.approx(planned, rel=0.02)


def test_the_total_of_a_real_model_is_what_serve_plans():
    """Pythia's keys call for the longest of the probes at load."""
    flags = ["EleutherAI/pythia-70m", "--context", 256, "--max-batch", 1]
    with Server(*flags) as server:
        assert inspect(*flags)["total_bytes"] == pytest.approx(server.metric(PLANNED), rel=0.02)


def test_sizes_follow_from_the_config(large):
    found = inspect(large, "--context", 8192, "--max-batch", 16, "--memory", "8GiB")
    assert found["parameters"] == 8_030_261_248
    keys_and_values = 8192 * 32 * 2 * 8 * 128 * 2
    assert found["state_bytes_per_sequence"] == pytest.approx(keys_and_values, rel=0.001)
    assert found["total_bytes"] == pytest.approx(2 * 8_030_261_248 + 16 * GIB, rel=0.02)
    assert (found["fits"], found["memory_bytes"]) == (False, 8 * GIB)
    assert "before any KV cache" in found["serve"]["error"]


@pytest.mark.parametrize(
    "memory, first_flags",
    [
        ("48GiB", ["--kv-cache-mb"]),
        ("30GiB", ["--max-batch", "--context", "--kv-cache", "--quantize"]),
        ("12GiB", ["--quantize"] * 2),
        ("1GiB", []),
    ],
)
def test_each_suggestion_fits(large, memory, first_flags):
    asked = {"--context": 8192, "--max-batch": 16, "--memory": memory}
    found = inspect(large, *sum(asked.items(), ()))
    assert not found["fits"]
    assert [one["flags"][0] for one in found["suggestions"]] == first_flags
    for suggestion in found["suggestions"]:
        flags = asked | dict(zip(suggestion["flags"][::2], suggestion["flags"][1::2], strict=True))
        changed = inspect(large, *sum(flags.items(), ()))
        assert changed["fits"]
        assert changed["total_bytes"] == suggestion["total_bytes"] <= 0.9 * found["memory_bytes"]


def test_a_quantized_config_is_not_quantized_again(tmp_path):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128}
    folder = config_only(tmp_path / "awq", LLAMA_8B | {"quantization_config": settings})
    assert "already quantized" in error("inspect", folder, "--quantize", "int8")
    suggestions = inspect(folder, "--memory", "8g")["suggestions"]
    assert [one["flags"][0] for one in suggestions] == ["--context"]


@pytest.mark.parametrize("size", ["24", "0GiB", "-1G", "nanG", "24 parsecs", "1e30T", ""])
def test_refuses_what_is_no_size(large, size):
    assert "such as 24GiB" in error("inspect", large, "--memory", size, status=2)


def test_opens_with_the_summary_and_groups_equal_tensors(tmp_path):
    config = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 64, "num_experts_per_tok": 2}
    text = output("inspect", config_only(tmp_path / "mixture", config), "--memory", "1TiB")
    summary, table = (part.splitlines() for part in text.split("\n\n"))
    labels = [line.split()[0] for line in summary]
    assert labels == ["Model", "Weights", "Head", "Basis", "State", "Total", "Fits"]
    assert len(table) == 1 + 13
    assert re.search(r"layers\.\*\.\S+\.experts\.\*\.w1\.weight +2048 .* 224.0 GiB .* 0-31\n", text)


def test_downloads_only_the_config(tiny, tmp_path):
    with serve_hub(tiny, tmp_path / "hub") as hub:
        found = json.loads(output("inspect", "owner/model", "--json", env=hub.env))
    assert hub.downloads == [("config.json", 0)]
    assert (found["estimated"], found["bytes"]) == (True, inspect(tiny)["bytes"])


def test_a_folder_must_have_all_its_shards_but_a_download_need_not(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "partial")
    (folder / SHARD).unlink()
    assert SHARD in error("inspect", folder)
    assert inspect(folder, "--random-weights")["fits"]
    with serve_hub(tiny, tmp_path / "hub") as hub:
        output("pull", "owner/model", env=hub.env)
        (hub.cache / "snapshots" / FIRST / SHARD).unlink()
        assert json.loads(output("inspect", "owner/model", "--json", env=hub.env))["estimated"]


def test_refuses_a_repository_that_lists_only_a_pickle(tiny, tmp_path):
    with serve_hub(tiny, tmp_path / "hub") as hub:

        def list_files(*names):
            listing = {"sha": FIRST, "siblings": [{"rfilename": name} for name in names]}
            hub.files["revision/main"] = json.dumps(listing).encode()

        list_files("config.json", "pytorch_model.bin")
        assert "only as a Python pickle" in error("inspect", "owner/model", env=hub.env)
        list_files("config.json", "pytorch_model.bin", "model.safetensors")
        assert "yes, in" in output("inspect", "owner/model", env=hub.env)


@pytest.mark.parametrize("name", ["BITSIFT_CONTEXT", "BITSIFT_EXPERT_CACHE_MB"])
def test_lists_the_tensors_even_if_serve_would_refuse_its_settings(tiny, name):
    env = {name: "16384"}
    found = json.loads(output("inspect", tiny, "--json", env=env))
    assert (found["fits"], found["total_bytes"], found["suggestions"]) == (False, None, [])
    assert found["tensors"] == inspect(tiny)["tensors"]
    assert found["serve"]["error"] in error(
        "serve", tiny, "--grpc", "127.0.0.1:0", "--http", "off", env=env
    )
    assert f"not in any memory: {found['serve']['error']}" in output("inspect", tiny, env=env)


@pytest.mark.parametrize("name", ["llama", "phi3", "gemma4", "muse_glimmer", "qwen2"])
def test_keeps_nothing_of_a_gguf_file_but_reads_its_header(tmp_path, name):
    file = min((FIXTURES / "gguf" / name).glob("*.gguf"))
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with serve_hub(file.parent, tmp_path / "hub") as hub:
        env = hub.env | {"TMPDIR": str(scratch)}
        remote = json.loads(output("inspect", f"owner/model:{file.name}", "--json", env=env))
        assert "has no" in run("inspect", "owner/model:other.gguf", env=env).stderr
    assert remote["tensors"] == report("inspect", file)["tensors"]
    assert not list(scratch.iterdir()) + list(hub.cache.glob("blobs/*"))


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_the_plan_stays_within_a_ulimit(roomy, flag):
    size, flags = 4 * GIB, [roomy, "--memory-fraction", "1"]
    command = [*limited(flag, size), PROGRAM, "inspect", *flags, "--device", "cpu"]
    assert f"free under ulimit {flag}" in check(*command)
    with Server(*flags, launcher=limited(flag, size)) as server:
        assert size / 4 < server.metric(PLANNED) < size
        replies = [server.stream(prompt="a", max_tokens=8, ignore_eos=True) for _ in range(64)]
        assert all(sum(len(piece.token_ids) for piece in reply) == 8 for reply in replies)


def test_a_refusal_names_the_ulimit(large):
    command = [PROGRAM, "bench", large, "--random-weights", "--device", "cpu"]
    refusal = subprocess.run(
        [*limited("-v", 4 * GIB), *command], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert refusal.returncode == 1
    assert "free under ulimit -v" in refusal.stderr


def test_equal_models_split_the_memory_evenly(roomy):
    models = [f"{name}={roomy}" for name in "abc"]
    with Server(*models, "--memory-fraction", 0.02) as server:
        sizes = [server.metric(PLANNED, model=name) for name in "abc"]
    assert sizes == pytest.approx([sizes[0]] * 3, rel=0.02)


def test_equal_models_get_equal_caches_whenever_they_load(roomy):
    flags = ["--max-batch", 1024, "--admin-dir", roomy.parent]
    with Server(f"a={roomy}", *flags, launcher=limited("-v", 8 * GIB)) as server:
        sizes = [server.metric(PLANNED, model="a")]
        for name in "ba":
            server.admin.LoadModel(admin_pb.LoadModelRequest(path=roomy.name, name=name))
            sizes.append(server.metric(PLANNED, model=name))
    assert sizes == pytest.approx([sizes[0]] * 3, rel=0.001)
