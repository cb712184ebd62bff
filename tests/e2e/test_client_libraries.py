"""The Python package and the C++ one, as they are installed."""

import asyncio
import importlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from harness import PROGRAM, ROOT, SMOL, Server, check, eventually, pb, services, user
from puppet import Puppet
from test_openai import ADD

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


@pytest.fixture(scope="module")
def bitsift(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    hatchling = [sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory"]
    check(*hatchling, folder, cwd=ROOT / "clients/python")
    check(
        *PIP, "wheel", *OFFLINE, "--no-cache-dir", "--wheel-dir", folder, *folder.glob("*.tar.gz")
    )
    check(*PIP, "install", *OFFLINE, "--target", folder / "site", *folder.glob("*.whl"))
    assert (folder / "site/bitsift/py.typed").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        # The harness has the proto's modules under the same name.
        patch.delitem(sys.modules, "bitsift")
        yield importlib.import_module("bitsift")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    check("cmake", "--install", Path(PROGRAM).parent, "--prefix", folder, "--component", "client")
    source = ROOT / "examples/generate"
    check("cmake", "-GNinja", "-S", source, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={folder}")
    check("cmake", "--build", folder / "build")
    return folder / "build/generate"


@contextmanager
def flaky_server(*attempts):
    """For each call in turn: the text that it gives, and the code with which it then fails."""
    left = list(attempts)

    class Flaky(services.InferenceServicer):
        def Generate(self, request, context):
            text, code = left.pop(0)
            context.set_trailing_metadata([("x-request-id", "theirs")])
            if text:
                ending = pb.FINISH_REASON_UNSPECIFIED if code else pb.FINISH_REASON_STOP
                yield pb.GenerateResponse(text=text, finish_reason=ending)
            if code:
                context.abort(grpc.StatusCode[code], "flaky")

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_InferenceServicer_to_server(Flaky(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None)
    assert left == [("unreached", None)]


class Blocking:
    """Gives AsyncClient the calls of Client."""

    def __init__(self, bitsift, address):
        self.open = lambda: bitsift.AsyncClient(address)

    def __getattr__(self, method):
        async def call(*arguments, **options):
            async with self.open() as client:
                return await getattr(client, method)(*arguments, **options)

        return lambda *arguments, **options: asyncio.run(call(*arguments, **options))


def both_clients(bitsift, address):
    with bitsift.Client(address) as client:
        yield client
    yield Blocking(bitsift, address)


def test_installs_from_a_git_url(tmp_path, smol):
    for folder in ("clients/python", "proto"):
        shutil.copytree(ROOT / folder, tmp_path / "origin" / folder)
    git = ["git", "-C", tmp_path / "origin", "-c", "user.name=test", "-c", "user.email="]
    for command in (["init"], ["add", "."], ["commit", "--message", "A copy"]):
        check(*git, *command)
    url = f"git+file://{tmp_path}/origin#subdirectory=clients/python"
    check(*PIP, "install", *OFFLINE, "--target", tmp_path / "site", url)
    program = f"import bitsift; print(bitsift.Client('{smol.address}').models()[0].name)"
    assert check(sys.executable, "-c", program, cwd=tmp_path / "site") == f"{SMOL}\n"


def test_both_python_clients_give_what_the_rpc_does(bitsift, smol):
    settings = {"max_tokens": 12, "seed": 3, "top_logprobs": 2}
    expected = smol.generate(chat=user("Hello"), **settings)
    messages = user("Hello")["messages"]
    with bitsift.Client(smol.address) as client:
        for reply in (
            client.generate(messages, **settings),
            Blocking(bitsift, smol.address).generate(messages, **settings),
        ):
            assert (reply.text, reply.logprobs) == (expected.text, list(expected.logprobs))
            assert list(reply.top_logprobs[0]) == expected.top_logprobs[0].token_ids
            assert reply.usage.completion_tokens == len(reply.token_ids)
        ids = client.tokenize("Größe 🦩")
        assert client.detokenize(ids) == "Größe 🦩"
        assert client.score(ids) == client.score("Größe 🦩")
        assert client.generate("1 + 1 =", json_schema={"enum": [2]}).text == "2"
        with pytest.raises(bitsift.Error, match="INVALID_ARGUMENT: top_p"):
            client.generate("A", top_p=2)
        with pytest.raises(TypeError, match="no setting max_token"):
            client.generate("A", max_token=1)
        with pytest.raises(TypeError, match="a list of texts"):
            client.generate(["A", "B"])
        with pytest.raises(TypeError, match="content must be one text"):
            client.generate([{"role": "user", "content": [{"type": "text", "text": "A"}]}])


def test_python_sends_and_reads_request_ids(bitsift, smol):
    for number, client in enumerate(both_clients(bitsift, smol.address)):
        mine = f"mine-{number}"
        assert client.generate("A", max_tokens=1, request_id=mine).request_id == mine
        smol.await_line(f"id={mine} .*Generate")
        client.models(request_id=f"{mine}/list")
        smol.await_line(f"id={mine}/list .*ListModels")
        smol.await_line(f"id={client.score('A B').request_id} .*Score")
        with pytest.raises(bitsift.Error) as refused:
            client.generate("A", top_p=2)
        smol.await_line(f"id={refused.value.request_id} .*INVALID_ARGUMENT")
        with pytest.raises(bitsift.Error, match="DEADLINE_EXCEEDED") as late:
            client.generate("A", ignore_eos=True, timeout=0.1, request_id=mine)
        assert late.value.request_id == mine
        with pytest.raises(ValueError, match="request_id"):
            client.tokenize("A", request_id="two words")


def test_python_reads_the_id_that_a_proxy_put_in_place_of_its_own(bitsift):
    attempts = [("whole", None), ("", "INTERNAL")] * 2
    with flaky_server(*attempts, ("unreached", None)) as address:
        for client in both_clients(bitsift, address):
            assert client.generate("a", request_id="mine").request_id == "theirs"
            with pytest.raises(bitsift.Error) as failed:
                client.generate("a", request_id="mine")
            assert failed.value.request_id == "theirs"


def test_python_scores_a_chat(bitsift, smol):
    asked = user("What is the capital of France?")["messages"]
    reply = smol.generate(chat={"messages": asked}, temperature=0, max_tokens=5, logprobs=True)
    for client in both_clients(bitsift, smol.address):
        score = client.score([*asked, {"role": "assistant", "content": reply.text}])
        assert score.token_ids == client.tokenize(asked) + list(reply.token_ids)
        assert score.reply_logprobs == pytest.approx(list(reply.logprobs), abs=1e-4)
        assert client.score(asked) == client.score(client.tokenize(asked))
        assert client.score(asked).reply_logprobs == []
        with pytest.raises(ValueError, match="thinking needs a list of messages"):
            client.score("A", thinking=False)


def test_python_joins_the_pieces_of_a_call(bitsift, tmp_path):
    script = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
    with Puppet(tmp_path) as server, bitsift.Client(server.address) as client:
        server.answers(user("Sum") | {"tools": [ADD]}, script)
        reply = client.generate(user("Sum")["messages"], tools=[ADD["function"]], tool_name="add")
    (call,) = reply.tool_calls
    assert (reply.finish_reason, call.name) == ("tool_calls", "add")
    assert call.arguments == '{"a": 2, "b": 3}'


def test_python_has_reasoning_and_what_steers_it(bitsift, tmp_path):
    messages = user("Hello")["messages"]
    with Puppet(tmp_path) as server, bitsift.Client(server.address) as client:
        server.answers(user("Hello"), "<think>123Hi!")
        settings = {"thinking_budget": 2, "stop_token_ids": [ord("!")]}
        for reply in (
            client.generate(messages, **settings),
            Blocking(bitsift, server.address).generate(messages, **settings),
        ):
            assert (reply.reasoning, reply.text, reply.usage.reasoning_tokens) == ("12", "Hi", 4)

        def prompt(messages, **chat):
            return client.detokenize(client.tokenize(messages, **chat))

        assert (
            prompt(messages) + "<think></think>"
            == prompt(messages, thinking=False)
            == prompt(messages, reasoning_effort="none")
            == prompt(messages, template_variables={"enable_thinking": False})
        )
        begun = [*messages, {"role": "assistant", "reasoning": "12", "content": "Hi"}]
        assert prompt(begun, continue_final_message=True).endswith("<think>12</think>Hi")
        with pytest.raises(ValueError, match="thinking needs a list of messages"):
            client.generate("A", thinking=False)
        with pytest.raises(bitsift.Error, match="dance"):
            client.generate(messages, tools=[ADD["function"]], allowed_tools="dance")
        schema = {"type": "array", "uniqueItems": True}
        (warning,) = client.generate("A", json_schema=schema, strict=False, max_tokens=1).warnings
        assert "uniqueItems" in warning


def test_python_has_tls_keys_deadlines_and_large_messages(bitsift, roomy, pki, tmp_path):
    (tmp_path / "keys").write_text("secret\n")
    flags = [
        "--tls-cert",
        pki / "server.crt",
        "--tls-key",
        pki / "server.key",
        "--context",
        1 << 16,
    ]
    flags += ["--tls-client-ca", pki / "ca.crt", "--api-keys-file", tmp_path / "keys"]
    tls = bitsift.Tls(pki / "ca.crt", pki / "client.crt", pki / "client.key")
    with Server(roomy, *flags) as server:
        with bitsift.Client(server.address, tls=tls, api_key="secret") as client:
            # Each of these bytes is a token that takes two in the response.
            assert len(client.tokenize("大" * 800_000)) >= 2_400_000
            with pytest.raises(bitsift.Error, match="DEADLINE_EXCEEDED"):
                client.generate("a", ignore_eos=True, timeout=0.05)
        with pytest.raises(bitsift.Error, match="UNAUTHENTICATED"):
            bitsift.Client(server.address, tls=tls).models()


def test_closing_a_python_stream_cancels_it(bitsift, roomy):
    with Server(roomy, "--context", 1 << 16) as server, bitsift.Client(server.address) as client:
        stream = client.stream("a", ignore_eos=True)
        next(stream)
        stream.close()
        eventually(lambda: "CANCELLED" in server.log)


def test_the_cpp_example_streams_a_reply(example, smol):
    assert (
        check(example, smol.address, "1, 2,") == smol.generate(prompt="1, 2,", max_tokens=32).text
    )


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([("", "UNAVAILABLE"), ("", "RESOURCE_EXHAUSTED"), ("whole", None)], "whole"),
        ([("", "UNAVAILABLE")] * 3, "UNAVAILABLE"),
        ([("begun", "UNAVAILABLE")], "UNAVAILABLE"),
        ([("", "INTERNAL")], "INTERNAL"),
    ],
)
def test_clients_retry_only_before_the_first_token(bitsift, example, attempts, expected):
    for generate in (
        lambda address: bitsift.Client(address).generate("a").text,
        lambda address: Blocking(bitsift, address).generate("a").text,
        lambda address: check(example, address, "a"),
    ):
        with flaky_server(*attempts, ("unreached", None)) as address:
            if expected.islower():
                assert generate(address) == expected
            else:
                with pytest.raises((bitsift.Error, AssertionError), match=expected):
                    generate(address)
