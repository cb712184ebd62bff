"""`generate` and `chat`."""

import os
import signal
import socket
import subprocess

import pytest
from harness import PATIENCE, PROGRAM, SMOL, error, output, report, run, user

QUESTION = "What is the capital of France?"


def briefly(server):
    return ["--server", server.address, "--temperature", "0", "--max-tokens", "12"]


def test_generate_asks_an_instruct_model(smol):
    expected = smol.generate(chat=user(QUESTION), temperature=0, max_tokens=12).text
    assert "Paris" in expected
    assert output("generate", QUESTION, *briefly(smol)) == expected + "\n"


def test_generate_continues_raw_text_up_to_a_stop_string(smol):
    stops = ["--stop", "never", "--stop", ", 7"]
    assert output("generate", *stops, "1, 2, 3, 4,", "--raw", *briefly(smol)) == " 5, 6\n"


def test_generate_passes_on_every_setting(smol):
    settings = {
        "max_tokens": 12,
        "temperature": 1.5,
        "top_p": 0.9,
        "top_k": 30,
        "min_p": 0.01,
        "repetition_penalty": 1.2,
        "presence_penalty": -0.5,
        "frequency_penalty": 0.5,
        "seed": 2**64 - 1,
    }
    chat = {"messages": [{"role": "system", "content": "Rhyme."}, *user("Größe?")["messages"]]}
    expected = smol.generate(chat=chat, logprobs=True, ignore_eos=True, **settings)
    flags = [
        word for key, value in settings.items() for word in ("--" + key.replace("_", "-"), value)
    ]
    flags += ["--server", smol.address, "--model", SMOL, "--system", "Rhyme.", "--ignore-eos"]
    reply = report("generate", "Größe?", *flags, "--logprobs")
    assert (reply["text"], reply["token_ids"]) == (expected.text, expected.token_ids)
    assert reply["logprobs"] == pytest.approx(list(expected.logprobs))
    assert reply["finish_reason"] == "FINISH_REASON_LENGTH"
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


def test_generate_names_what_is_wrong(smol):
    assert "context holds 512" in error("generate", "word " * 600, *briefly(smol), "--json")
    assert SMOL in error("generate", "Hi", "--model", "other", *briefly(smol))
    assert "not UTF-8" in error("generate", os.fsdecode(b"caf\xe9"), *briefly(smol))


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_says_how_to_start_a_server(closed_port, command):
    message = error(*command, "--server", closed_port)
    assert closed_port in message
    assert "bitsift serve" in message


def test_reaches_a_local_server_despite_a_proxy(smol, closed_port):
    env = {"http_proxy": f"http://{closed_port}", "no_proxy": ""}
    assert "Paris" in output("generate", QUESTION, *briefly(smol), env=env)


def test_chat_remembers_until_it_is_reset(smol):
    def replies(*turns):
        return output("chat", *briefly(smol), stdin="\n".join(turns).encode())

    assert "Felix" in replies("My cat is called Felix.", "What is my cat called?").splitlines()[-1]
    forgotten = replies(
        "My cat is called Felix.", "/reset", "What is my cat called?", "/exit", "Hi"
    )
    assert forgotten.endswith(replies("What is my cat called?"))


def test_chat_reads_files_as_editors_save_them(smol):
    def replies(text):
        return output("chat", *briefly(smol), stdin=text.encode())

    assert replies("\ufeffHé!\r\n\r\nWhy?") == replies("Hé!\rWhy?\r") == replies("Hé!\nWhy?\n")
    for encoding in ("utf-16", "utf-16-le", "utf-16-be"):
        assert "UTF-16" in error("chat", *briefly(smol), stdin="Hi\nWhy?\n".encode(encoding))


def test_chat_drops_only_the_turn_that_fails(smol):
    result = run("chat", *briefly(smol), stdin=f"{'word ' * 600}\n{QUESTION}\n".encode())
    assert result.returncode == 1
    assert "context holds 512" in result.stderr
    assert "Paris" in result.stdout


def test_ctrl_c_stops_a_reply_and_not_the_chat(smol):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [PROGRAM, "chat", "--server", smol.address, "--ignore-eos"]
    with subprocess.Popen(command, bufsize=0, **pipes) as chat:
        chat.stdin.write(b"Tell a long story.\n")
        assert chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        _, log = chat.communicate(b"/exit\n", timeout=PATIENCE)
    assert (chat.returncode, log) == (0, b"(interrupted)\n")
