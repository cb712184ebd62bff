"""Several models in one server, and changing them while it serves."""

import itertools
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import FIXTURES, Server, admin_pb, bearer, error, failure, join, pb

ASK = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True}


@pytest.fixture
def shelf(tiny):
    """The folder of `tiny`, with a second model in it."""
    shutil.copytree(FIXTURES / "models/qwen3", tiny.parent / "other")
    shutil.copytree(FIXTURES / "text/tiny", tiny.parent / "other", dirs_exist_ok=True)
    return tiny.parent


def load(server, metadata=None, **fields):
    return server.admin.LoadModel(admin_pb.LoadModelRequest(**fields), metadata=metadata)


def unload(server, name):
    return server.admin.UnloadModel(admin_pb.UnloadModelRequest(name=name))


def served(server):
    models = server.stub.ListModels(pb.ListModelsRequest()).models
    return {model.name: model.architecture for model in models}


def test_serves_each_model_as_if_it_were_alone(shelf):
    alone = []
    for name in ("tiny", "other"):
        with Server(shelf / name) as server:
            alone.append(server.generate(**ASK))
    assert alone[0] != alone[1]
    with Server(shelf / "tiny", f"b={shelf / 'other'}") as server:
        assert served(server) == {"tiny": "llama", "b": "qwen3"}
        streams = [server.stream(model=name, **ASK) for name in ("tiny", "b")]
        assert [join(stream) for stream in streams] == alone
        assert failure(server.generate, **ASK) == (
            "INVALID_ARGUMENT",
            'the request must name a model; this server has "b", "tiny"',
        )


def test_refuses_names_that_clash(tiny):
    ports = ["--grpc", "127.0.0.1:0", "--http", "off"]
    assert "NAME=MODEL" in error("serve", *ports, tiny, tiny)
    assert "NAME=MODEL" in error("serve", *ports, tiny, tiny, "--name", "a", status=2)
    assert "MODEL is required" in error("serve", *ports, status=2)


def test_the_admin_service_is_off_by_default(tiny):
    with Server(tiny) as server:
        code, message = failure(unload, server, "tiny")
        assert code == "UNIMPLEMENTED" and "--admin-dir" in message


def test_loads_and_unloads_and_is_ready_only_with_a_model(shelf):
    with Server("--admin-dir", shelf) as server:
        assert server.get("/readyz") == (503, "no model is loaded\n")
        loaded = load(server, path="other/", quantize="int8", context=32)
        assert (loaded.model.name, loaded.model.context_length) == ("other", 32)
        assert loaded.model.format.startswith("int8") and not loaded.replaced
        assert server.get("/readyz")[0] == 200
        assert len(server.generate(**ASK).token_ids) == 8
        unload(server, "other")
        assert server.get("/readyz")[0] == 503
        assert failure(server.generate, **ASK)[0] == "NOT_FOUND"
        assert failure(unload, server, "other")[0] == "NOT_FOUND"


def test_a_replacement_that_fails_or_does_not_fit_leaves_the_old_model(shelf):
    broken = shutil.copytree(shelf / "other", shelf / "broken")
    weights = max(broken.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-9])
    with Server(shelf / "tiny", "--admin-dir", shelf) as server:
        before = server.generate(**ASK)
        for fields, code, cause in [
            ({"path": "broken"}, "DATA_LOSS", weights.name),
            ({"path": "absent"}, "NOT_FOUND", "absent"),
            ({"path": "other", "quantize": "int9"}, "INVALID_ARGUMENT", "int9"),
            ({"path": "other", "kv_cache_mb": -1}, "INVALID_ARGUMENT", "negative"),
            ({"path": "other", "kv_cache_mb": 1 << 30}, "RESOURCE_EXHAUSTED", "other models"),
        ]:
            refusal = failure(load, server, name="tiny", **fields)
            assert refusal[0] == code and cause in refusal[1]
            assert server.generate(**ASK) == before


def test_loads_nothing_from_outside_its_folder(shelf):
    (shelf / "inside").mkdir()
    (shelf / "inside/link").symlink_to(shelf / "tiny")
    shutil.copytree(shelf / "tiny", shelf / "inside-not")
    (shelf / "inside/near").symlink_to(shelf / "inside-not")
    with Server("--admin-dir", shelf / "inside") as server:
        for path in ("../tiny", "../absent", str(shelf / "tiny"), "link", "near", "", "a\0b"):
            assert failure(load, server, path=path)[0] == "INVALID_ARGUMENT", path
        assert failure(load, server, path="some/hub-model")[0] == "NOT_FOUND"
        assert not served(server)


def test_only_an_admin_key_changes_models(shelf):
    flags = ["--admin-dir", shelf, "--api-key", "user"]
    assert "--admin-key" in error("serve", *flags)
    assert "--admin-key" in error("serve", "--admin-dir", shelf, "--grpc", "0.0.0.0:0")
    with Server(*flags, "--admin-key", "root") as server:
        assert failure(load, server, path="tiny")[0] == "UNAUTHENTICATED"
        assert failure(load, server, bearer("user"), path="tiny")[0] == "PERMISSION_DENIED"
        assert load(server, bearer("root"), path="tiny").model.name == "tiny"


def test_no_request_fails_while_its_model_is_replaced(shelf):
    done = threading.Event()

    def keep_asking():
        replies = set()
        while not done.is_set():
            replies.add(tuple(server.generate(**ASK).token_ids))
        return replies

    with Server(shelf / "tiny", "--admin-dir", shelf) as server, ThreadPoolExecutor(8) as pool:
        askers = [pool.submit(keep_asking) for _ in range(8)]
        expected = set()
        try:
            for path in itertools.islice(itertools.cycle(["other", "tiny"]), 30):
                assert load(server, path=path, name="tiny").replaced
                expected.add(tuple(server.generate(**ASK).token_ids))
        finally:
            done.set()
        # Each reply is wholly one model's.
        assert set().union(*(asker.result() for asker in askers)) == expected
        assert len(expected) == 2


def test_a_long_reply_on_a_retired_model_holds_up_only_a_load_that_needs_its_memory(roomy):
    # A large one plans on 40% of the memory, and touches next to none of it.
    flags = ["--admin-dir", roomy.parent, "--kv-cache-mb", 1]
    with Server(roomy, *flags, "--grace-seconds", 0) as server, ThreadPoolExecutor(1) as pool:
        refusal = failure(load, server, path="tiny", kv_cache_mb=1 << 30)[1]
        large = {
            "path": "tiny",
            "kv_cache_mb": int(re.search(r"the (\d+) MiB", refusal)[1]) * 2 // 5,
        }
        load(server, **large)
        stream = server.stream(prompt="Hi", ignore_eos=True)
        next(stream)
        load(server, path="tiny")
        load(server, **large)
        assert server.metric("bitsift_retired_memory_bytes") > large["kv_cache_mb"] << 20
        waiting = pool.submit(load, server, **large)
        server.await_line("waiting_for_memory")
        stream.cancel()
        assert waiting.result().replaced


def test_says_at_the_start_if_a_replacement_would_not_fit(tiny):
    with Server(tiny, "--admin-dir", tiny.parent) as server:
        assert "would not fit" not in server.log
        refusal = failure(load, server, path="tiny", kv_cache_mb=1 << 30)[1]
    most = int(re.search(r"the (\d+) MiB", refusal)[1]) * 2 // 3
    with Server(tiny, "--admin-dir", tiny.parent, "--kv-cache-mb", most) as server:
        assert "would not fit" in server.log


def test_a_load_that_is_stuck_does_not_keep_the_process_alive(shelf):
    (shelf / "other/tokenizer.json").unlink()
    os.mkfifo(shelf / "other/tokenizer.json")
    with Server("--admin-dir", shelf, "--grace-seconds", 0) as server:
        loading = server.admin.LoadModel.future(admin_pb.LoadModelRequest(path="other"))
        with (shelf / "other/tokenizer.json").open("w"):
            server.process.terminate()
            assert server.wait() == 1
        assert "a step or a load is stuck" in server.log
        assert loading.exception() is not None


def test_a_load_goes_on_after_its_call_is_cancelled(shelf):
    tokenizer = shelf / "other/tokenizer.json"
    contents = tokenizer.read_bytes()
    tokenizer.unlink()
    os.mkfifo(tokenizer)
    with Server("--admin-dir", shelf) as server:
        loading = server.admin.LoadModel.future(admin_pb.LoadModelRequest(path="other"))
        with tokenizer.open("wb") as pipe:
            assert loading.cancel()
            pipe.write(contents)
        server.await_line("loaded model=other")
        assert served(server) == {"other": "qwen3"}
