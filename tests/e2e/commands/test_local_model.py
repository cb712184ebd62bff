"""`chat MODEL` and `generate MODEL PROMPT`, which need no server."""

import signal
import subprocess
from pathlib import Path

from harness import PROGRAM, TIMEOUT, Server, error, output, report

LOADING = ["--device", "cpu", "--quantize", "int4"]
BRIEFLY = ["--seed", 1, "--max-tokens", 16, "--ignore-eos"]


def test_replies_are_those_of_a_server(tiny):
    def ask(*where):
        turns = b"Hi\nWhy?\n/reset\nHi\n"
        reply = report("generate", *where, "Hi", *BRIEFLY, "--logprobs")
        return reply["logprobs"], output("chat", *where, *BRIEFLY, stdin=turns)

    with Server(tiny, *LOADING) as server:
        served = ask("--server", server.address)
    assert ask(tiny, *LOADING) == served
    assert ask(tiny, "--device", "cpu")[0] != served[0]


def test_ctrl_c_stops_a_reply_and_there_is_no_socket(roomy):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [PROGRAM, "chat", roomy, *LOADING, "--ignore-eos"]
    with subprocess.Popen(command, bufsize=0, **pipes) as chat:
        chat.stdin.write(b"Hi\n")
        assert chat.stdout.read(1)
        files = [str(link.readlink()) for link in Path(f"/proc/{chat.pid}/fd").iterdir()]
        chat.send_signal(signal.SIGINT)
        _, log = chat.communicate(b"/exit\n", timeout=TIMEOUT)
    assert files and not [name for name in files if name.startswith("socket:")]
    assert chat.returncode == 0 and log.endswith(b"(interrupted)\n")


def test_a_servers_variables_neither_load_a_model_nor_hinder_one(tiny):
    env = {"BITSIFT_MODEL": "missing", "BITSIFT_QUANTIZE": "int8", "BITSIFT_API_KEY": "a"}
    with Server(tiny) as server:
        assert output("generate", "Hi", *BRIEFLY, env=env | {"BITSIFT_GRPC": server.address})
    env["BITSIFT_SERVER"] = server.address
    assert output("generate", tiny, "Hi", "--device", "cpu", *BRIEFLY, env=env)


def test_a_file_for_chats_may_name_the_model(tiny, tmp_path):
    flags = [*LOADING, *BRIEFLY]
    expected = output("chat", tiny, "--system", "Be\nbrief", *flags, stdin=b"Hi")
    for table in ("", "[chat]"):
        (tmp_path / "a.toml").write_text(f'{table}\nmodel = "{tiny}"\nsystem = "Be\\nbrief"')
        assert output("chat", "--config", tmp_path / "a.toml", *flags, stdin=b"Hi") == expected


def test_names_what_does_not_go_together(tiny):
    assert "--quantize requires MODEL" in error("chat", "--quantize", "int8", status=2)
    assert "--server" in error("chat", tiny, "--server", "127.0.0.1:1", status=2)
    assert "empty" in error("chat", "", status=2)
    assert "PROMPT" in error("generate", status=2)
    assert "PROMPT is required" in error("generate", "a/b.gguf", "--quantize", "int8", status=2)
    assert "requires MODEL" in error("generate", "Hi", "--quantize", "int8", status=2)
    assert "/missing" in error("chat", tiny / "missing", *LOADING)
    assert "context holds 8" in error("generate", tiny, "word " * 20, "--context", 8, *LOADING)
