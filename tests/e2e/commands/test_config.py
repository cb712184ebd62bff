"""--config, and how a client finds the server whose settings it has."""

import json
from pathlib import Path

import pytest
from harness import Server, bearer, error, failure, output, report

# The free memory would differ between two runs.
INSPECT = ["inspect", "--memory", "1GiB"]


@pytest.fixture
def config(tiny, monkeypatch):
    """Writes a.toml beside the folder `tiny`, in the current folder, and gives its flag."""
    monkeypatch.chdir(tiny.parent)

    def write(text, encoding="utf-8"):
        Path("a.toml").write_bytes(text.encode(encoding))
        return ["--config", "a.toml"]

    return write


def test_a_server_and_its_clients_share_a_file(config):
    text = """
        model = ["one=tiny", "two=tiny"]  # a list
        context = 64
        compression = false
        grace_seconds = 0.5
        api-key = "a#b"
        [generate]  # a table
        model-name = "two"
        max-tokens = 1_0
        raw = true
        ignore-eos = true
    """
    with Server(*config(text)) as server:
        assert failure(server.generate, prompt="a", metadata=bearer("a"))[0] == "UNAUTHENTICATED"
        flags = config(f'grpc = "{server.address}"\n{text}')
        models = report("models", *flags)["models"]
        assert [(one["name"], one["context_length"]) for one in models] == [
            ("one", 64),
            ("two", 64),
        ]
        assert len(report("generate", "Hi", *flags)["token_ids"]) == 10
        assert server.await_line(r"Generate model=(\w+) code=OK")[1] == "two"


def test_flags_beat_variables_which_beat_a_table_which_beats_the_top(config):
    def streams(*flags, **env):
        short = ["--device", "cpu", "--prompt-tokens", 1, "--new-tokens", 1, "--repeat", 1]
        return json.loads(output("bench", *short, *flags, env=env))["streams"]

    top = 'model = "tiny"\njson = true\nstreams = 2\n'
    assert streams(*config(top)) == 2
    flags = config(top + "[bench]\nstreams = 3\n[eval]\nwindows = 9\n")
    assert streams(*flags) == streams(BITSIFT_CONFIG="a.toml", BITSIFT_STREAMS="") == 3
    assert streams(*flags, BITSIFT_STREAMS="4", BITSIFT_CONFIG="missing.toml") == 4
    assert streams(*flags, "--streams", 5, BITSIFT_STREAMS="4") == 5


def test_a_stronger_source_turns_off_a_switch_or_a_rival(config):
    flags = config('model = "tiny"\njson = true')
    assert output(*INSPECT, *flags, env={"BITSIFT_JSON": "0"}) == output(*INSPECT, "tiny")
    with Server("tiny", *config("kv-cache-mb = 8"), "--memory-fraction", 0.01) as server:
        assert "up to 8.0 MiB" not in server.log


def test_inspect_and_pull_prepare_for_the_files_server(config):
    serve = 'context = 32\n[serve]\nquantize = "int8"\ncontext = 64\nmax-queue = 3\n'
    for model in ('"tiny"', '["tiny"]', '"one=tiny"', '["one=tiny"]'):
        flags = config(f"{serve}model = {model}")
        found = report("inspect", *flags)
        assert (found["model"], found["context"]) == ("tiny", 64)
        assert found["tensors"] == report("inspect", "tiny", "--quantize", "int8")["tensors"]
        assert "--quantize fills" in error("pull", *flags, "--weight-cache-mb", 0)
    assert output("pull", env={"BITSIFT_MODEL": "one=tiny"}) == "tiny\n"

    flags = config(f'{serve}model = ["one=tiny", "two=tiny"]\n[inspect]\ncontext = 48')
    for command in ("inspect", "pull"):
        assert "a.toml:6: model lists 2 models" in error(command, *flags, status=2)
    assert report("inspect", "tiny", *flags)["context"] == 48


def test_reads_files_as_editors_save_them(config):
    text = 'model = "tiny"\n\n[inspect]\nquantize = "int8"\n'
    expected = output(*INSPECT, "tiny", "--quantize", "int8")
    for saved in ("\ufeff" + text.replace("\n", "\r\n"), text.replace(" = ", "\t=\t").strip()):
        assert output(*INSPECT, *config(saved)) == expected
    assert "UTF-16" in error("inspect", *config(text, "utf-16"), status=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmax-bacth = 1", "a.toml:2: serve has no key max-bacth: did you mean max-batch?"),
        ('api-keys = "hunter2"', "no key api-keys: did you mean api-key?"),
        ("temperature = 0", "serve has no key temperature"),
        ("[chat]\ntemperatur = 0", "chat has no key temperatur: did you mean temperature?"),
        ("[server]\ncontext = 9", "[server] is for no command: did you mean serve?"),
        ('config = "b.toml"', "serve has no key config"),
        ("max-batch = 0", 'got "0" (a.toml:1 sets max-batch; see'),
        ("max-batch = 1\nmax_batch = 2", "max-batch is there twice"),
        ("context = [8, 9]", "context takes one value"),
        ("name = 1.10", "name takes text in quotes"),
        ('full-head = ""', "a.toml:1: full-head takes true or false"),
        ("api-key = false", "api-key takes a value"),
        ('api-key = ""', "got an empty one"),
        ("api-key = []", "got an empty one"),
        ('api-key = "a\\u0000hunter2"', "NUL"),
        ("\n\napi-key = hunter2", "a.toml:3: expected TOML"),
        pytest.param("a." * 16_000 + "a = 1", "has more tables in it", id="deep"),
        pytest.param("a." * 200_000 + "a = 1", "at most 32 KiB", id="long"),
        ("quantize: int8", "a.toml:1: expected TOML"),
        ("kv-cache-mb = 8\nmemory-fraction = 0.5", "a.toml:2 sets memory-fraction"),
    ],
)
def test_a_mistake_is_named_with_its_line(config, text, message):
    said = error("serve", "missing", *config(text), status=2)
    assert message in said and "hunter2" not in said


def test_a_missing_file_is_an_error():
    assert "empty" in error("serve", "missing", "--config", "", status=2)
    said = error("serve", "missing", env={"BITSIFT_CONFIG": "gone.toml"}, status=2)
    assert "BITSIFT_CONFIG: cannot read gone.toml" in said


def test_clients_follow_their_servers_address(config, pki):
    tls = f'tls-cert = "{pki}/server.crt"\ntls-key = "{pki}/server.key"\n'
    with Server("tiny", *config(tls)) as server:
        # The certificate lists only 127.0.0.1.
        everywhere = server.address.replace("127.0.0.1", "0.0.0.0")
        env = {"BITSIFT_TLS_CA": str(pki / "ca.crt"), "BITSIFT_GRPC": everywhere}
        for command in (["models"], ["generate", "Hi", "--max-tokens", 1]):
            assert output(*command, env=env)
        assert output("models", "--server", server.address, env=env | {"BITSIFT_GRPC": "no port"})
        assert output("health", *config(f'[serve]\ngrpc = "{everywhere}"\n{tls}')) == "ready\n"
