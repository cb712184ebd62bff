"""`loadtest --url`, on the tiny model and on a mock of other servers, and replayed chats."""

import json
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import PROGRAM, TIMEOUT, Server, error, output, report, run
from test_loadtest import Mock, counts

USAGE = {"prompt_tokens": 9, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 4}}


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


# Three chunks with six tokens, as a server that has only OpenAI's fields would send them.
REPLY = [
    delta(role="assistant"),
    delta(reasoning_content="Hm"),
    delta(content="Ja"),
    delta(content=" ß"),
    delta("length"),
    {"choices": [], "usage": USAGE},
]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body, missing=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body.encode()) + missing))
        self.end_headers()
        self.wfile.write(body.encode())
        self.close_connection = missing > 0

    def refuse(self, status, message):
        self.answer(status, json.dumps({"error": {"message": message}}))

    def stream(self, events, **options):
        self.answer(200, "".join(f"data: {json.dumps(one)}\r\n\r\n" for one in events), **options)

    def drop(self):
        self.close_connection = True

    def hold(self):
        self.rfile.read(1)
        self.drop()

    def do_GET(self):
        self.server.keys.append(self.headers["Authorization"])
        self.server.paths.append(self.path)
        self.answer(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.paths.append(self.path)
        self.server.bodies.append(body)
        self.server.keys.append(self.headers["Authorization"])
        self.question = body["prompt"] if "prompt" in body else body["messages"][-1]["content"]
        if unknown := self.server.unknown & body.keys():
            self.refuse(400, f"Unknown parameter: {unknown.pop()}")
        elif self.question == "Hello":  # the trial
            self.stream(REPLY)
        else:
            self.server.ports.add(self.client_address[1])
            self.server.reply(self)


class Other(ThreadingHTTPServer):
    """Another maker's server. It notes each request, and `reply` answers all but the trial."""

    request_queue_size = 64

    def __init__(self, reply=lambda call: call.stream(REPLY), models=("m",), unknown=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.reply, self.models, self.unknown = reply, models, set(unknown)
        self.paths, self.bodies, self.keys, self.ports = [], [], [], set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.flags = ["loadtest", "--url", self.url, "--warmup", 0]
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def save(tmp_path):
    def write(*records):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return write


def test_counts_what_the_server_counts_in_every_mode(tiny, tmp_path):
    with Server(tiny, "--max-queue", 1000) as server:
        flags = ["loadtest", "--url", server.url, "--prompt-tokens", 8, "--new-tokens", 5]
        result = report(*flags, "--concurrency", 200, "--requests", 400)
        assert (counts(result), result["http_statuses"]) == ((400, 0, 0), {"200": 400})
        assert (result["completion_tokens"], result["ttft_ms"]["count"]) == (400 * 5, 400)
        # With the trial and the warm-up.
        assert server.metric("bitsift_generated_tokens_total") == (400 + 1 + 4) * 5
        assert (result["server"], result["model"]) == (f"{server.url}/v1", "tiny")
        assert counts(report(*flags, "--raw", "--rate", 100, "--duration", 0.2)) == (20, 0, 0)

        page = tmp_path / "sweep.html"
        sweep = ["--sweep", "--rate", 10, "--duration", 0.2, "--steps", 2, "--html", page]
        assert report(*flags, *sweep, "--turns", 2, "--target-ttft-ms", 1e6)["best_rate"] == 20
        assert "is 20 chats/s" in page.read_text()
        assert "context of 512" in error(*flags, "--turns", 40)


def test_later_turns_find_the_chat_in_the_cache_over_both_apis(roomy):
    chats = ["--turns", 3, "--requests", 4, "--concurrency", 2, "--system-tokens", 20]
    chats += ["--prompt-tokens", 10, "--new-tokens", 8, "--temperature", 0, "--seed", 1]
    results = []
    for flag, address in (("--server", "address"), ("--url", "url")):
        with Server(roomy, "--context", 2048) as server:
            results.append(report("loadtest", flag, getattr(server, address), *chats))
    for result in results:
        assert (counts(result), result["completed_chats"]) == ((12, 0, 0), 4)
        assert (result["completion_tokens"], result["later_ttft_ms"]["count"]) == (12 * 8, 8)
        assert result["cached_tokens"] > result["prompt_tokens"] / 2
    assert results[0]["prompt_tokens"] == results[1]["prompt_tokens"]


def test_replays_each_shape_with_the_servers_own_replies(save):
    def said(*texts):
        roles = ["user", "assistant"] * len(texts)
        return [{"role": roles[i], "content": text} for i, text in enumerate(texts)]

    talk = zip(["human", "gpt"] * 2, ["c", "old", "d", "older"], strict=True)
    file = save(
        {"messages": said("a", "old", "b")},
        {"conversations": [{"from": who, "value": text} for who, text in talk]},
        {"turns": ["e", "f"]},
        "g",
    )

    def expected(reply):
        pairs = ("ab", "cd", "ef")
        return [chat for a, b in pairs for chat in (said(a), said(a, reply, b))] + [said("g")]

    with Other() as other:
        result = report(*other.flags, "--prompts", file, "--turns", "all")
        assert [body["messages"] for body in other.bodies[1:]] == expected("Ja ß")
        assert (result["chats"], result["completed_chats"], result["requests"]) == (4, 4, 7)
        assert report(*other.flags, "--prompts", file, "--turns", 1)["requests"] == 4
    with Mock() as mock:
        report(*mock.flags, "--prompts", file, "--turns", "all")
    chats = [request.chat.messages for request in mock.requests]
    assert [[{"role": m.role, "content": m.content} for m in chat] for chat in chats] == expected(
        ""
    )


def test_a_chat_keeps_its_place_while_its_user_thinks_and_ends_with_a_refusal(save):
    times = []

    def reply(call):
        times.append(time.monotonic())
        call.refuse(429, "full") if call.question == "no" else call.stream(REPLY)

    file = save({"turns": ["a", "no", "never"]}, {"turns": ["b", "c"]})
    with Other(reply) as other:
        flags = [*other.flags, "--prompts", file, "--turns", "all", "--think-time"]
        result = report(*flags, 0.1)
        assert [body["messages"][-1]["content"] for body in other.bodies[1:]] == [
            "a",
            "no",
            "b",
            "c",
        ]
        assert (counts(result), result["completed_chats"]) == ((3, 1, 0), 1)
        assert times[1] - times[0] >= 0.1
        assert report(*flags, TIMEOUT, "--duration", 0.2)["requests"] == 1


def test_sends_tools_settings_and_extra_fields(save):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    function = {"name": "add", "description": "Sums", "parameters": {"type": "object"}}
    record = {
        "messages": [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "2", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": function}],
        "max_tokens": 7,
    }
    extra = json.dumps({"top_k": 3, "stream_options": {"continuous_usage_stats": None}})
    with Other() as other:
        flags = ["--prompts", save(record), "--temperature", 0.7, "--ignore-eos"]
        result = run(*other.flags, *flags, "--extra-body", extra)
    fields = {"model": "m", "temperature": 0.7, "ignore_eos": True, "top_k": 3, "stream": True}
    assert other.bodies[1] == record | fields | {"stream_options": {"include_usage": True}}
    assert "1 replies were shorter" in result.stderr


def test_takes_a_server_with_only_openais_fields_and_several_tokens_in_a_chunk():
    with Other(unknown=["ignore_eos", "max_tokens"]) as other:
        ran = run(*other.flags, "--requests", 2, "--new-tokens", 6, "--json")
    result = json.loads(ran.stdout)
    assert "only OpenAI's own fields" in ran.stderr
    assert other.bodies[-1]["max_completion_tokens"] == 6
    assert (result["completion_tokens"], result["itl_ms"]["count"]) == (2 * 6, 2 * 4)
    assert (result["prompt_tokens"], result["cached_tokens"], len(other.ports)) == (18, 8, 1)

    with Other(lambda call: call.stream(REPLY[:-1])) as other:
        result = report(*other.flags, "--requests", 2)
    assert (result["completion_tokens"], result["without_usage"]) == (2 * 3, 2)


def test_tells_every_ending_apart(save):
    endings = {
        "dropped": lambda call: call.drop(),
        "whole": lambda call: call.stream(REPLY),
        "full": lambda call: call.refuse(429, "full"),
        "busy": lambda call: call.answer(503, "<h1>Busy</h1>"),
        "broken": lambda call: call.refuse(500, "oh\x1b[2J"),
        "error": lambda call: call.stream([*REPLY[:3], {"error": "out of memory"}]),
        "unfinished": lambda call: call.stream(REPLY[:3]),
        "not a stream": lambda call: call.answer(200, '{"choices": []}'),
        "cut": lambda call: call.stream(REPLY[:3], missing=1),
    }
    with Other(lambda call: endings[call.question](call)) as other:
        flags = [*other.flags, "--prompts", save(*endings)]
        ran = run(*flags, "--json")
        text = run(*flags).stdout
    result = json.loads(ran.stdout)
    assert (ran.returncode, counts(result), result["no_status"]) == (1, (1, 2, 6), 1)
    assert result["http_statuses"] == {"200": 5, "429": 1, "500": 1, "503": 1}
    failures = {kind: alike["count"] for kind, alike in result["failures"].items()}
    assert failures == {"NO_STATUS": 1, "HTTP 500": 1, "DATA_LOSS": 4}
    assert "5 with 200, 1 with 429, 1 with 500, 1 with 503, 1 with none" in text
    assert "1 HTTP 500, the first: oh [2J" in text
    assert "the stream ended in an error: out of memory" in text


def test_counts_a_request_that_a_kept_connection_lost(save):
    def reply(call):
        call.drop() if len(call.server.bodies) == 3 else call.stream(REPLY)

    with Other(reply) as other:
        result = report(*other.flags, "--prompts", save("a", "b"))
    assert (counts(result), result["resent"], len(other.bodies)) == ((2, 0, 0), 1, 4)


def test_requests_wait_neither_for_each_other_nor_for_ever():
    everyone = threading.Barrier(24, timeout=TIMEOUT)
    with Other(lambda call: (everyone.wait(), call.stream(REPLY))) as other:
        assert counts(report(*other.flags, "--rate", 200, "--requests", 24)) == (24, 0, 0)

    held = threading.Event()
    with Other(lambda call: (held.set(), call.hold())) as other:
        command = [PROGRAM, *map(str, other.flags), "--duration", str(TIMEOUT), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert held.wait(TIMEOUT)
            process.send_signal(signal.SIGINT)
            result = json.loads(process.communicate(timeout=TIMEOUT)[0])
        assert (process.returncode, result["cancelled"], result["no_status"]) == (0, 1, 0)
        result = json.loads(run(*other.flags, "--requests", 2, "--timeout", 0.1, "--json").stdout)
        assert (result["failures"]["DEADLINE_EXCEEDED"]["count"], result["no_status"]) == (2, 2)


@pytest.mark.parametrize(
    ("typed", "base", "query"),
    [
        ("/", "/v1", ""),
        ("/v1/", "/v1", ""),
        ("/v1/chat/completions", "/v1", ""),
        ("/api/openai?key=secret", "/api/openai", "?key=secret"),
    ],
)
def test_finds_the_routes_from_any_form_of_the_url(typed, base, query):
    with Other() as other:
        url = other.url.replace("//", "//me:secret@") + typed
        ran = run("loadtest", "--url", url, "--requests", 1, "--raw", "--json")
    assert set(other.paths) == {f"{base}/models{query}", f"{base}/completions{query}"}
    assert json.loads(ran.stdout)["server"] == other.url + base
    assert "secret" not in ran.stdout + ran.stderr


def test_has_keys_and_certificates(tiny, pki):
    tls = ["--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key"]
    with Server(tiny, *tls, "--tls-client-ca", pki / "ca.crt", "--api-key", "k") as server:
        flags = ["loadtest", "--url", server.url, "--requests", 2, "--prompt-tokens", 4]
        assert "--tls-ca" in error(*flags)
        assert "--tls-ca" in error(*flags, "--tls-ca", pki / "stranger.crt")
        flags += ["--tls-ca", pki / "ca.crt"]
        assert "certificate" in error(*flags, "--api-key", "k")
        flags += ["--tls-cert", pki / "client.crt", "--tls-key", pki / "client.key"]
        said = error(*flags, env={"BITSIFT_API_KEY": "k"})
        assert "needs a key" in said and "BITSIFT_URL_API_KEY" in said
        assert "does not take the key" in error(*flags, "--api-key", "x", "--model", "tiny")
        assert "HTTP 404" in error(*flags, "--api-key", "k", "--model", "other")
        assert counts(report(*flags, "--api-key", "k")) == (2, 0, 0)


def test_names_what_is_wrong_before_any_load():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no answer from http://{address}/v1" in error(
            "loadtest", "--url", f"http://{address}"
        )
        for url in (address, f"ftp://{address}"):
            assert "expected an http://" in error("loadtest", "--url", url)
    with Other(models=["a", "b"], unknown=["top_k"]) as other:
        flags = other.flags
        assert 'several: "a" "b"' in error(*flags)
        flags += ["--model", "unlisted"]
        assert "need an https://" in error(*flags, "--tls")
        assert "printable" in error(*flags, "--api-key", "a\r\nHost: b")
        assert "--extra-body: not valid JSON" in error(*flags, "--extra-body", "{top_k: 1}")
        assert "--prompts" in error(*flags, "--turns", "all")
        assert "excludes" in error(*flags, "--server", address, status=2)
        assert other.bodies == []
        said = error(*flags, "--extra-body", '{"top_k": 1}')
        assert "400: Unknown parameter: top_k" in said and "--raw" not in said
        other.unknown.add("chat_template")
        assert "needs --raw" in error(*flags, "--extra-body", '{"chat_template": ""}')
        few_files = ["prlimit", "--nofile=64", PROGRAM, *map(str, flags), "--concurrency", "99"]
        assert "ulimit" in subprocess.run(few_files, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("config", "env", "key"),
    [
        ("", {"BITSIFT_API_KEY": "own"}, None),
        ('api-key = "own"', {}, None),
        ('[serve]\napi-key = "own"', {}, None),
        ('[loadtest]\napi-key = "its"', {"BITSIFT_API_KEY": "own"}, "Bearer its"),
        ('api-key = "own"', {"BITSIFT_URL_API_KEY": "its"}, "Bearer its"),
    ],
)
def test_another_server_gets_only_a_key_that_is_meant_for_it(tmp_path, config, env, key):
    file = tmp_path / "a.toml"
    file.write_text(config)
    flags = ["loadtest", "--config", file, "--warmup", 0, "--requests", 1]
    with Other() as other:
        output(*flags, "--url", other.url, env=env)
        output(*flags, env=env | {"BITSIFT_URL": other.url})
    assert set(other.keys) == {key}


def test_ones_own_server_gets_only_its_own_key(tiny):
    env = {"BITSIFT_API_KEY": "own", "BITSIFT_URL_API_KEY": "its"}
    with Server(tiny, env=env) as server:
        assert "stand for no flag" not in server.log
        flags = ["--server", server.address, "--requests", 1, "--prompt-tokens", 4]
        assert "1 completed" in output("loadtest", *flags, env=env | {"BITSIFT_URL": server.url})


@pytest.mark.parametrize(
    "load", [["--requests", 2], ["--sweep", "--rate", 50, "--duration", 0.1, "--steps", 1]]
)
def test_a_server_that_rejects_everything_fails_the_run(load):
    with Other(lambda call: call.refuse(503, "Loading model")) as other:
        ran = run(*other.flags, *load)
    assert ran.returncode == 1
    assert "every request was rejected, the first with: Loading model" in ran.stderr
