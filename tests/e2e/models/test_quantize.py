"""`bitsift quantize`, as its users run it."""

import json
import re
import shutil
import subprocess

import pytest
from harness import (
    FIXTURES,
    PROGRAM,
    ROOT,
    SMOL,
    Server,
    error,
    eventually,
    output,
    report,
    run,
    user,
)

TEXT = ROOT / "LICENSE"
QUICK = ("--calibration-tokens", 1024, "--window", 64, "--device", "cpu")
EXPORTS = json.loads((FIXTURES / "vllm_exports.json").read_text())


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def calibrate(tiny, tmp_path):
    """The digest of the tokens that a file's bytes give."""

    def digest(contents):
        path = tmp_path / f"text-{len(list(tmp_path.iterdir()))}"
        path.write_bytes(contents)
        made = report("quantize", tiny, "--output", f"{path}-out", "--calibration", path, *QUICK)
        return made["recipe"]["calibration"]["sha256"]

    return digest


def test_the_default_makes_a_folder_that_serves_and_scores_as_reported(tiny, tmp_path):
    out = tmp_path / "new/folder"
    before = files(tiny)
    scoring = ("--eval-text", TEXT, "--eval-windows", 3)
    made = report("quantize", tiny, "--output", f"{out}/", "--calibration", TEXT, *QUICK, *scoring)
    assert files(tiny) == before
    assert made == json.loads((out / "report.json").read_text())
    assert 4 < made["bits_per_weight"] <= 4.25
    inspected = report("inspect", out)
    assert made["bytes"] == inspected["bytes"]
    assert (report("inspect", tiny)["basis"], inspected["basis"]) == ("original", "recorded")
    windows = ("--context", 64, "--windows", 3, "--device", "cpu")
    scored = report("eval", out, "--text", TEXT, "--baseline", tiny, *windows)
    for key in ("perplexity", "baseline_perplexity", "kl", "top1_agreement"):
        assert made[key] == scored[key]
    page = (out / "report.html").read_text()
    assert f"{made['perplexity']:.3f}" in page and not re.search("src=|href=|<script", page)
    with Server(out) as server:
        assert len(server.generate(prompt="a", max_tokens=5, ignore_eos=True).token_ids) == 5
    again = error("quantize", out, "--output", tmp_path / "again", "--method", "round")
    assert "already quantized" in again


def test_a_real_model_still_answers(tmp_path):
    recipe = ("--method", "rotate", "--quantize", "int8")
    assert "not measured" in output("quantize", SMOL, "--output", tmp_path / "smol", *recipe)
    with Server(tmp_path / "smol", "--context", 128) as server:
        question = user("What is the capital of France?")
        assert "Paris" in server.generate(chat=question, max_tokens=16, temperature=0).text


@pytest.mark.parametrize(
    ("method", "stages", "weights"),
    [
        ("none", [], "bf16"),
        ("fp8", [], "fp8row"),
        ("int8_sq", ["smoothquant"], "int8row"),
        ("int4_awq", ["awq"], "int4g128"),
        ("w4a8_awq", ["smoothquant", "awq"], "int4g128"),
        ("gptq,rotate", ["rotate", "gptq"], "int4g32"),
    ],
)
def test_methods_by_name(tiny, tmp_path, method, stages, weights):
    flags = ("--output", tmp_path / "out", "--calibration", TEXT, "--method", method)
    made = report("quantize", tiny, *flags, *QUICK)
    assert made["recipe"]["stages"] == stages
    assert {one["format"] for one in made["matrices"] if one["layer"] is not None} == {weights}
    assert (made["kl"] == 0) == (method == "none")


def test_a_killed_run_resumes_to_the_same_bytes(tiny, tmp_path):
    text = tmp_path / "long.txt"
    text.write_text(TEXT.read_text() * 20)
    command = ["quantize", tiny, "--calibration", text, "--calibration-tokens", 100000, "--output"]
    output(*command, tmp_path / "whole")
    arguments = [PROGRAM, *map(str, command), tmp_path / "out"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        eventually(lambda: (tmp_path / "out.partial/state.safetensors").exists())
        process.kill()
    assert not (tmp_path / "out").exists()
    assert "resuming after" in run(*command, tmp_path / "out").stderr
    assert files(tmp_path / "out") == files(tmp_path / "whole")


def test_short_text_is_a_warning_with_the_numbers(tiny, tmp_path):
    result = run("quantize", tiny, "--output", tmp_path / "out", "--calibration", TEXT, "--json")
    made = json.loads(result.stdout)
    assert f"gives {made['calibration_tokens']} tokens" in result.stderr
    assert "of the 262144 that" in made["warnings"][0]


def test_files_as_editors_save_them_give_the_same_tokens(calibrate):
    lines = TEXT.read_bytes().splitlines()
    records = [json.dumps({"text": line.decode(), "id": 1}).encode() for line in lines]
    chats = [json.dumps(user(line.decode()) | {"prompt": "?"}).encode() for line in lines]
    digests = set()
    for clean in (lines, records, chats):
        digests.add(calibrate(b"\n".join(clean)))
        assert calibrate(b"\xef\xbb\xbf" + b"\r\n".join(clean) + b"\r\n\r\n") in digests
    assert len(digests) == 3
    parts = [[{"type": "text", "text": line.decode()}] for line in lines]
    logged = [json.dumps(user(part)).encode() for part in parts]
    assert calibrate(b"\n".join(logged)) == calibrate(b"\n".join(chats))


def test_a_file_that_is_named_json_lines_is_not_read_as_prose(tiny, tmp_path):
    (tmp_path / "data.JSONL").write_text('// exported\n{"text": "a"}')
    flags = ("--output", tmp_path / "out", "--calibration", tmp_path / "data.JSONL")
    assert "line 1: expected a JSON object" in error("quantize", tiny, *flags)


def test_rules_count_only_against_a_budget_that_the_user_gave(tiny, tmp_path):
    flags = ("quantize", tiny, "--calibration", TEXT, *QUICK, "--rule", "down_proj=int8")
    made = report(*flags, "--output", tmp_path / "default")
    others = [m for m in made["matrices"] if m["layer"] is not None and "down" not in m["name"]]
    weights = sum(round(8 * m["bytes"] / m["bits_per_weight"]) for m in others)
    assert 4 < 8 * sum(m["bytes"] for m in others) / weights <= 4.25
    bound = report(*flags, "--output", tmp_path / "bound", "--bits-per-weight", 5)
    assert bound["bits_per_weight"] <= 5


def test_the_default_exports_and_reports_the_bits_in_its_files(tiny, tmp_path):
    flags = ("--calibration", TEXT, *QUICK, "--export", "compressed-tensors")
    made = report("quantize", tiny, "--output", tmp_path / "out", *flags)
    stored = 0
    for shard in (tmp_path / "out").glob("*.safetensors"):
        data = shard.read_bytes()
        for name, entry in json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).items():
            if name.endswith(("weight_packed", "weight_scale")):
                stored += entry["data_offsets"][1] - entry["data_offsets"][0]
    assert stored == sum(m["bytes"] for m in made["matrices"] if m["layer"] is not None) > 0


def export_command(tmp_path, family, flags):
    model = shutil.copytree(FIXTURES / "models" / family, tmp_path / family)
    shutil.copytree(FIXTURES / "text/tiny", model, dirs_exist_ok=True)
    common = ("--method", "round", "--calibration", TEXT, *QUICK, "--output", tmp_path / "out")
    return "quantize", model, *common, *flags.split(), "--export", "compressed-tensors"


@pytest.mark.parametrize("case", EXPORTS, ids=lambda case: f"{case['family']} {case['flags']}")
def test_an_export_has_settings_that_vllm_selects_schemes_for(tmp_path, case):
    made = report(*export_command(tmp_path, case["family"], case["flags"]))
    assert made["kl"] is not None, "the export did not load"
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["quantization_config"] == case["settings"]


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", "--quantize fp8g16", "cannot be fp8g16: vLLM loads no groups of fp8"),
        ("llama", "--quantize int8row --rule v_proj=fp8g128", "cannot be fp8g128"),
        ("mixtral", "--quantize fp8 --rule w2=int8row", "experts, got fp8row and int8row"),
        ("mixtral", "--quantize fp8 --rule layers.1.*.w1=keep", "experts, got f16 and fp8row"),
        ("qwen3_moe", "--quantize int4row", "int4row experts only if the hidden size"),
    ],
)
def test_an_export_that_vllm_cannot_load_is_refused(tmp_path, family, flags, message):
    assert message in error(*export_command(tmp_path, family, flags))
    assert [path.name for path in tmp_path.iterdir()] == [family]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b" \n", "expected text"),
        ("some text".encode("utf-16"), "UTF-8"),
        (b'{"text": "a"}\n\n{"txt": "b"}', 'line 3: expected a JSON record with "text"'),
        (b'[\n{"text": "a"}', "line 1: this JSON list has no end"),
        (b'{"messages": [{"content": "a"}]}', "messages[0].role is missing"),
        (b'{"messages": [{"role": "user", "text": "a"}]}', "messages[0].content is missing"),
    ],
)
def test_bad_text_is_named(tiny, tmp_path, contents, message):
    (tmp_path / "text").write_bytes(contents)
    flags = ("--output", tmp_path / "out", "--calibration", tmp_path / "text")
    assert message in error("quantize", tiny, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--bits-per-weight", 2), "expected at least"),
        (("--rule", "nothing=int8"), "matches no matrix"),
        (("--keep-layers", "0,2"), "only 2"),
        (("--window", 513), "context of 512"),
        (("--export", "compressed-tensors", "--quantize", "nf4"), "expected int4, int8 or fp8"),
        (("--export", "compressed-tensors", "--quantize", "int4"), "divides its 48 inputs"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_any_file(tiny, tmp_path, flags, message):
    assert message in error(
        "quantize", tiny, "--output", tmp_path / "o", "--calibration", TEXT, *flags
    )
    assert list(tmp_path.iterdir()) == [tiny]


def test_nothing_is_overwritten(tiny, tmp_path):
    assert "--calibration FILE" in error("quantize", tiny, "--output", tmp_path / "out")
    (tmp_path / "link").symlink_to(tiny)
    model = tiny.rename(tmp_path / "out.partial")
    before = files(model)
    for name in ("out", "out.partial", "link", "out.partial/config.json"):
        error("quantize", model, "--method", "round", "--output", tmp_path / name)
    assert files(model) == before
