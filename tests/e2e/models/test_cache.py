"""The weight cache, `pull` and `cache`. tests/server/weight_cache has a test for each fault."""

import fcntl
import json
import os
import shutil
import time
from pathlib import Path

import harness
import pytest
from harness import FIXTURES, Server, error, output, report, run
from test_downloads import FIRST, SECOND, SHARD, serve_hub

NAME = "owner/model"
FOUND, KEPT = "weights were found in", "weights are kept for the next start"


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    """The folder of a weight cache that is on by default, beside an empty hub cache."""
    monkeypatch.delenv("BITSIFT_WEIGHT_CACHE_MB")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "cache/bitsift/weights"


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with serve_hub(tiny, tmp_path / "hub") as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        yield hub


def start(model, *flags):
    """A server's log, and its reply."""
    with Server(model, "--quantize", "int4", *flags) as server:
        reply = server.generate(prompt="Hi", max_tokens=8, seed=1, ignore_eos=True, logprobs=True)
        assert len(reply.logprobs) == 8
        return server.log, (list(reply.token_ids), list(reply.logprobs))


def listed():
    return [(each["model"], each["format"]) for each in report("cache", "list")["entries"]]


def files_in(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if not each.is_dir())


def test_a_start_gives_the_same_reply_whatever_the_cache_holds(tiny, weights):
    log, expected = start(tiny, "--weight-cache-mb", 0)
    assert "quantized weights" not in log and not weights.exists()
    for note in (KEPT, FOUND):
        log, reply = start(tiny)
        assert note in log and reply == expected

    (entry,) = weights.iterdir()
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    for note in ("could not be used: it is damaged", FOUND):
        log, reply = start(tiny)
        assert note in log and reply == expected

    shutil.rmtree(weights)
    weights.write_text("in the way")
    log, reply = start(tiny)
    assert "are not kept" in log and reply == expected
    assert "are not kept" in error("pull", tiny, "--quantize", "int4")


def test_another_build_reuses_nothing(tiny, tmp_path, monkeypatch):
    output("pull", tiny, "--quantize", "int4")
    copy = Path(shutil.copy(harness.PROGRAM, tmp_path))
    monkeypatch.setattr(harness, "PROGRAM", copy)
    assert FOUND in run("pull", tiny, "--quantize", "int4").stderr
    with copy.open("ab") as file:
        file.write(b"\0")
    assert KEPT in run("pull", tiny, "--quantize", "int4").stderr
    assert listed() == [(str(tiny), "int4g32")]


def test_pull_prepares_a_start_with_no_network(hub, monkeypatch):
    snapshot = hub.cache / "snapshots" / FIRST
    assert output("pull", NAME) == f"{snapshot}\n"
    assert listed() == [(NAME, None)]
    assert report("pull", NAME, "--quantize", "int4") == {"model": NAME, "path": str(snapshot)}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert FOUND in start(NAME)[0]
    assert "turns off" in error("pull", NAME, "--quantize", "int4", "--weight-cache-mb", 0)

    download, entry = report("cache", "list")["entries"]
    assert download["bytes"] >= sum(each.stat().st_size for each in snapshot.iterdir())
    assert (download["kind"], download["path"]) == ("download", str(hub.cache))
    assert (entry["model"], entry["kind"], entry["commits"]) == (NAME, "quantized", [FIRST])
    assert entry["bytes"] == Path(entry["path"]).stat().st_size
    rows = [line.split()[:2] for line in output("cache", "list").splitlines()]
    assert rows[:3] == [["MODEL", "HOLDS"], [NAME, "download"], [NAME, "int4g32"]]

    with Server(NAME, "--quantize", "int4") as server:
        assert report("cache", "remove", NAME) == {
            "model": NAME,
            "download_bytes": download["bytes"],
            "quantized_bytes": entry["bytes"],
        }
        assert len(server.generate(prompt="Hi", max_tokens=4, ignore_eos=True).token_ids) == 4
    assert listed() == [] and not hub.cache.exists()
    assert "has no download" in error("cache", "remove", NAME)


def test_removing_a_revision_keeps_what_others_share(hub):
    output("pull", NAME)
    blobs = files_in(hub.cache / "blobs")
    hub.commit = SECOND
    hub.files["config.json"] += b"\n"
    output("pull", NAME)
    removed = report("cache", "remove", f"{NAME}@main")
    assert removed["download_bytes"] == len(hub.files["config.json"]) + len(SECOND)
    assert files_in(hub.cache / "blobs") == blobs and files_in(hub.cache / "refs") == []
    assert all(each.exists() for each in (hub.cache / "snapshots" / FIRST).iterdir())
    output("cache", "remove", f"{NAME}@{FIRST}")
    assert not hub.cache.exists()


def test_removing_a_tag_keeps_the_other_gguf_files(hub):
    model = (FIXTURES / "gguf/chat/model.gguf").read_bytes()
    hub.files = {"m-Q4_0.gguf": model, "m-Q8_0.gguf": model + b"\0"}
    for file in hub.files:
        output("pull", f"{NAME}:{file}")
    assert report("cache", "remove", f"{NAME}:q8_0")["download_bytes"] == len(model) + 1
    assert files_in(hub.cache / "snapshots") == [f"{FIRST}/m-Q4_0.gguf"]
    assert "has no download" in error("cache", "remove", f"{NAME}:q8_0")


def test_a_shared_blob_is_counted_and_left_to_huggingface_hub(hub):
    output("pull", NAME)
    size = report("cache", "list")["bytes"]
    blob = (hub.cache / "snapshots" / FIRST / SHARD).resolve()
    shared = hub.cache.parent / "blobs/cc" / ("c" * 64)
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    assert report("cache", "list")["bytes"] == size
    result = run("cache", "remove", NAME, "--json")
    assert json.loads(result.stdout)["download_bytes"] == size - shared.stat().st_size
    assert "hf cache prune" in result.stderr


def test_remove_refuses_during_a_download(hub):
    output("pull", NAME)
    before = files_in(hub.cache)
    with next((hub.cache.parent / ".locks").rglob("*.lock")).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process is downloading" in error("cache", "remove", NAME)
    assert files_in(hub.cache) == before


def test_remove_touches_nothing_outside_the_cache(hub, tiny, tmp_path):
    originals = files_in(tiny)
    output("pull", tiny, "--quantize", "int4")
    assert error("cache", "remove", env={"BITSIFT_MODEL": str(tiny)}, status=2)
    for name in (tmp_path, "..", "owner/..", f"{NAME}@../.."):
        assert "the cache has no" in error("cache", "remove", name)
    assert "of quantized weights" in output("cache", "remove", f"{tiny}/")

    output("pull", NAME)
    (hub.cache / "snapshots" / FIRST / "folder").symlink_to(tiny)
    (hub.cache / "snapshots" / FIRST / "file").symlink_to(tiny / "config.json")
    output("cache", "remove", f"{NAME}@main")
    assert files_in(tiny) == originals

    output("pull", NAME)
    moved = hub.cache.rename(tmp_path / "moved")
    hub.cache.symlink_to(moved)
    before = files_in(moved)
    assert "through a link" in error("cache", "remove", NAME)
    assert files_in(moved) == before


def test_quantized_weights_can_be_removed_alone(hub, tiny, weights):
    for model in (NAME, tiny):
        output("pull", model, "--quantize", "int4")
    output("cache", "remove", NAME, "--keep-download")
    assert listed() == [(str(tiny), "int4g32"), (NAME, None)]

    (entry,) = weights.iterdir()
    entry.write_text(json.dumps("no label"))
    assert listed()[0] == (str(entry), "unreadable")
    output("cache", "remove", entry)
    assert listed() == [(NAME, None)]


@pytest.mark.parametrize("name", [NAME, f"{NAME}@main"])
def test_quantized_weights_are_found_when_the_download_is_behind_a_link(hub, tmp_path, name):
    output("pull", NAME)
    hub.cache.symlink_to(hub.cache.rename(tmp_path / "moved"))
    output("pull", NAME, "--quantize", "int4")
    assert "of quantized weights" in output("cache", "remove", name, "--keep-download")
    assert listed() == [(NAME, None)]


def test_files_from_the_future_are_not_waited_for(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    blob = tmp_path / "blobs" / ("a" * 64)
    blob.parent.mkdir()
    blob.touch()
    os.utime(blob, (0, time.time() + 86400))
    # A second for each would outlast the command's timeout.
    for number in range(2 * int(harness.TIMEOUT)):
        (folder / f"{number}.safetensors").symlink_to(blob)
    assert KEPT in run("pull", folder, "--quantize", "int4").stderr
