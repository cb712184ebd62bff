"""A quantized folder notices damage to its tokenizer, and lets its settings be edited."""

import hashlib
import json
import shutil

import pytest
from harness import FIXTURES, ROOT, Server, error, output, pb, report, user

SCORE = ("--text", ROOT / "LICENSE", "--windows", 8, "--context", 32, "--device", "cpu")


def quantize(model, out):
    output("quantize", model, "--output", out, "--method", "round", "--device", "cpu")
    return out


@pytest.fixture
def folder(tiny, tmp_path):
    return quantize(tiny, tmp_path / "out")


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def swap_two_ids(tokenizer):
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["e"] = ids["e"], ids["a"]


def test_a_changed_tokenizer_is_refused_until_its_checksum_is_removed(folder):
    path = folder / "tokenizer.json"
    checksums = json.loads((folder / "config.json").read_text())["quantization_config"]["sha256"]
    assert checksums["tokenizer.json"] == hashlib.sha256(path.read_bytes().rstrip()).hexdigest()
    before = report("eval", folder, *SCORE)
    edit_json(path, swap_two_ids)
    assert '"tokenizer.json" is damaged' in error("eval", folder, *SCORE)
    ports = ("--grpc", "127.0.0.1:0", "--http", "off")
    assert '"tokenizer.json" is damaged' in error("serve", folder, *ports)
    edit_json(folder / "config.json", lambda c: c["quantization_config"]["sha256"].pop(path.name))
    assert report("eval", folder, *SCORE)["perplexity"] != before["perplexity"]


def test_each_file_of_an_older_tokenizer_has_a_checksum(tiny, tmp_path):
    model = json.loads((tiny / "tokenizer.json").read_text())["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    (tiny / "tokenizer.json").unlink()
    (tiny / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tiny / "merges.txt").write_text("\n".join(merges), encoding="utf-8")
    (tiny / "added_tokens.json").write_text("{}")
    (tiny / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    folder = quantize(tiny, tmp_path / "out")
    (tiny / "merges.txt").write_text("")
    assert "merges.txt is empty" in error("eval", tiny, *SCORE)
    report("eval", folder, *SCORE)
    for name in ("vocab.json", "merges.txt", "added_tokens.json"):
        good = (folder / name).read_bytes()
        (folder / name).write_bytes(good[:-1])
        assert f'"{name}" is damaged' in error("eval", folder, *SCORE)
        (folder / name).unlink()
        assert f'"{name}" is missing' in error("eval", folder, *SCORE)
        (folder / name).write_bytes(good)


def test_settings_and_templates_may_be_edited_and_line_ends_may_change(folder):
    path = folder / "tokenizer.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    edit_json(folder / "config.json", lambda config: config.update(max_position_embeddings=99))
    edit_json(folder / "generation_config.json", lambda config: config.update(temperature=0.1))
    template = "Q: {{ messages[0].content }}"
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=template))
    with Server(folder) as server:
        assert server.stub.ListModels(pb.ListModelsRequest()).models[0].context_length == 99
        ids = server.stub.Tokenize(pb.TokenizeRequest(chat=user("a"))).ids
        assert server.stub.Detokenize(pb.DetokenizeRequest(ids=ids)).text == "Q: a"


@pytest.mark.parametrize("name", ["v1_gpt2", "v1_granitemoe"])
def test_a_folder_with_no_checksum_of_its_tokenizer_opens(tmp_path, name):
    folder = shutil.copytree(FIXTURES / "native" / name, tmp_path / name)
    shutil.copytree(FIXTURES / "text/tiny", folder, dirs_exist_ok=True)
    assert report("eval", folder, *SCORE)["tokens"] == 8 * 31
