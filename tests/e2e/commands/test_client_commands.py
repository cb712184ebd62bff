"""The commands that talk to a server, but for the measurements of `loadtest`."""

import os
import signal
import socket
import subprocess

import pytest
from harness import PROGRAM, SMOL, TIMEOUT, Server, error, output, report, run, user

QUESTION = "What is the capital of France?"
INFERENCE = [
    ["generate", "Hi", "--max-tokens", 2, "--json"],
    ["chat"],
    ["models"],
    ["loadtest", "--requests", 2, "--new-tokens", 2],
]
COMMANDS = [*INFERENCE, ["health"], ["load", "tiny"], ["unload", "tiny"]]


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


@pytest.mark.parametrize("command", COMMANDS)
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
        _, log = chat.communicate(b"/exit\n", timeout=TIMEOUT)
    assert (chat.returncode, log) == (0, b"(interrupted)\n")


@pytest.fixture
def pem(tmp_path, monkeypatch):
    """Fills the current folder with NAME.pem and NAME.key, for two authorities and two leaves."""
    monkeypatch.chdir(tmp_path)
    leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    server = f"{leaf} -addext subjectAltName=IP:127.0.0.1"
    for name, flags in {"ca": "", "other": "", "server": server, "client": leaf}.items():
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {flags}"
        )
        subprocess.run(command.split(), check=True, capture_output=True)


def identity(name):
    return ["--tls-cert", f"{name}.pem", "--tls-key", f"{name}.key"]


def test_every_command_takes_tls_a_certificate_and_a_key(tiny, pem):
    secure = [*identity("server"), "--tls-client-ca", "ca.pem", "--api-key", "one,two"]
    with Server(tiny, *secure, "--admin-dir", tiny.parent, "--admin-key", "root") as server:
        flags = ["--server", server.address, "--tls-ca", "ca.pem"]
        assert "--tls-cert" in error("models", *flags, "--api-key", "two")
        assert "other.pem" in error("models", *flags, "--api-key", "two", *identity("other"))
        flags += identity("client")
        for command in INFERENCE:
            output(*command, *flags, "--api-key", "two\r\n")
            assert "needs a key; give --api-key" in error(*command, *flags)
        assert output("health", *flags) == "ready\n"
        assert "does not take the key" in error("models", *flags, "--api-key", "three")
        assert "admin" in error("unload", "tiny", *flags, "--api-key", "two")
        output("load", "tiny", *flags, "--api-key", "root")
        output("unload", "tiny", *flags, env={"BITSIFT_API_KEY": "root"})


def test_explains_a_tls_mismatch(tiny, pem):
    with Server(tiny, *identity("server")) as server:
        flags = ["models", "--server", server.address]
        assert "give --tls or --tls-ca" in error(*flags)
        assert "--tls-ca FILE" in error(*flags, "--tls")
        assert "other.pem did not sign" in error(*flags, "--tls-ca", "other.pem")
        assert "tiny" in output(*flags, "--tls", env={"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": "ca.pem"})
        # Only `health` does without verification.
        assert "--tls-ca FILE" in error(*flags, *identity("server"))
        flags += ["--tls-ca", "ca.pem"]
        assert "its key" in error(*flags, "--tls-cert", "client.pem", "--tls-key", "other.key")
        by_name = server.address.replace("127.0.0.1", "localhost")
        assert "another name" in error(*flags, "--server", by_name)
    with Server(tiny) as server:
        message = error("models", "--server", server.address, "--tls-ca", "ca.pem")
        assert "not use TLS" in message
        assert message.count("\n") == 1


def test_refuses_what_grpc_would_abort_on(pem, closed_port):
    flags = ["models", "--server", closed_port]
    assert "byte 2 is 0x0A" in error(*flags, "--api-key", "a\nb")
    assert "one key" in error(*flags, "--api-key", "a,b")
    assert "--tls-key" in error(*flags, "--tls-cert", "client.pem")
    assert "with a CERTIFICATE" in error(*flags, "--tls-ca", "ca.key")
    assert "cannot read missing.pem" in error(*flags, "--tls-ca", "missing.pem")


@pytest.mark.parametrize("more", [{}, {"BITSIFT_TLS_CLIENT_CA": "other.pem"}])
def test_health_works_in_the_servers_own_environment(tiny, pem, more):
    env = more | {
        "BITSIFT_TLS_CERT": "client.pem",  # which lists no address
        "BITSIFT_TLS_KEY": "client.key",
        "BITSIFT_API_KEY": "one,two",
    }
    with Server(tiny, "--drain-delay-seconds", TIMEOUT, env=env) as server:
        env["BITSIFT_GRPC"] = server.address.replace("127.0.0.1", "0.0.0.0")
        env["BITSIFT_HTTP"] = server.url.removeprefix("https://")
        assert output("health", env=env) == "ready\n"
        assert "did not sign" in error("health", "--tls-ca", "other.pem", env=env)
        server.process.terminate()
        answers = (run("health", env=env) for _ in range(100))
        assert "is not ready" in next(one for one in answers if one.returncode == 1).stderr
        assert output("health", "--live", env=env) == "alive\n"
        server.process.kill()
        server.wait()
        assert "no server answers" in error("health", "--live", env=env)


def test_health_gives_up_on_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "within 0.1 s" in error("health", "--server", address, "--timeout", 0.1)


def test_loads_lists_and_unloads_models(tiny):
    with Server(tiny, "--admin-dir", tiny.parent, "--quantize", "int8") as server:
        flags = ["--server", server.address]
        assert output("load", "tiny", "--name", "two", *flags).startswith("Loaded two: llama, int8")
        settings = ["--quantize", "", "--context", 64, "--kv-cache-mb", 1]
        loaded = report("load", "tiny", "--name", "two", *settings, *flags)
        model = loaded["model"]
        assert (loaded["replaced"], model["format"], model["context_length"]) == (True, "bf16", 64)
        assert model in report("models", *flags)["models"]
        rows = [line.split() for line in output("models", *flags).splitlines()]
        assert ["two", "llama", "bf16", "cpu", "64", "yes"] in rows

        assert "give --model NAME" in error("generate", "Hi", *flags)
        assert "context holds 64" in error("generate", "word " * 99, "--model", "two", *flags)
        assert "missing" in error("load", "missing", *flags)
        assert output("unload", "two", *flags) == "Unloaded two\n"
        assert "two" in error("unload", "two", *flags)


def test_says_how_to_turn_on_the_admin_service(smol):
    assert "--admin-dir" in error("load", "tiny", "--server", smol.address)
