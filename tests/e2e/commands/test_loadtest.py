"""`loadtest`, on the tiny model and on a mock server that misbehaves on request."""

import json
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import grpc
import pytest
from harness import PROGRAM, TIMEOUT, Server, error, output, pb, report, run, services

SHORT = ["--prompt-tokens", 40, "--new-tokens", 5]


@pytest.fixture
def flags(tiny):
    with Server(tiny, "--name", "<b>&tiny", "--max-queue", 1000) as server:
        yield ["loadtest", "--server", server.address]


def counts(result):
    return result["completed"], result["rejected"], result["failed"]


class Mock(services.InferenceServicer):
    """Notes each call, and lets `before_reply` hold it or end it."""

    def __init__(self, before_reply=lambda request, context: None):
        self.before_reply = before_reply
        self.requests = []
        self.peers = set()

    def __enter__(self):
        self.server = grpc.server(ThreadPoolExecutor(32))
        services.add_InferenceServicer_to_server(self, self.server)
        port = self.server.add_insecure_port("127.0.0.1:0")
        self.flags = ["loadtest", "--server", f"127.0.0.1:{port}", "--warmup", 0]
        self.server.start()
        return self

    def __exit__(self, *_):
        self.server.stop(None).wait()

    def ListModels(self, request, context):
        model = pb.Model(name="m", context_length=512, vocabulary_size=99, has_chat_template=True)
        return pb.ListModelsResponse(models=[model])

    def Generate(self, request, context):
        self.requests.append(request)
        self.peers.add(context.peer())
        self.before_reply(request, context)
        yield pb.GenerateResponse(token_ids=[1])
        yield pb.GenerateResponse(token_ids=[2, 3, 4], finish_reason=pb.FINISH_REASON_LENGTH)


def hold(context):
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait(TIMEOUT)


def test_counts_exact_lengths_without_the_warm_up_or_the_cache(flags):
    for _ in range(2):
        result = report(*flags, *SHORT, "--concurrency", 300, "--requests", 600)
        assert counts(result) == (600, 0, 0)
        assert (result["prompt_tokens"], result["completion_tokens"]) == (600 * 40, 600 * 5)
        assert result["cached_tokens"] == 0
    assert result["tokens_per_s"] == pytest.approx(result["requests_per_s"] * 5, rel=1e-3)
    assert result["ttft_ms"]["count"] == 600
    for times in (result["ttft_ms"], result["total_ms"]):
        assert 0 < times["p50"] <= times["p90"] <= times["p99"] <= times["max"]

    again = run(*flags, *SHORT, "--requests", 2, "--seed", result["seed"])
    assert "2 completed, 0 rejected, 0 failed" in again.stdout
    assert "64 of 80 prompt tokens came from the prefix cache" in again.stderr


def test_needs_no_tokenizer(tiny):
    (tiny / "tokenizer.json").unlink()
    with Server(tiny, "--random-weights") as server:
        flags = ["loadtest", "--server", server.address, *SHORT]
        assert counts(report(*flags, "--rate", 100, "--duration", 0.2)) == (20, 0, 0)
        assert report(*flags, "--duration", 0.1)["completed"] > 0


def test_reports_each_prompt_that_the_server_refuses(flags, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("Hello\n" + "word " * 600)
    result = run(*flags, "--prompts", file, "--new-tokens", 3, "--ignore-eos", "--json")
    assert (result.returncode, counts(json.loads(result.stdout))) == (1, (1, 0, 1))
    assert "512" in json.loads(result.stdout)["failures"]["INVALID_ARGUMENT"]["first_message"]


def test_sends_the_prompts_of_a_file_in_turn(tmp_path):
    file = tmp_path / "prompts.jsonl"
    chat = {"messages": [{"role": "system", "content": "Rhyme."}]}
    file.write_text(f'\ufeff{{"text": "Größe?", "max_tokens": 2}}\r\n\r\n{json.dumps(chat)}')
    with Mock() as mock:
        flags = [*mock.flags, "--prompts", file, "--new-tokens", 9]
        result = report(*flags, "--requests", 3, "--temperature", 0)
        output(*flags, "--raw")
    assert (result["completion_tokens"], result["itl_ms"]["count"]) == (3 * 4, 3 * 3)
    question = {"messages": [{"role": "user", "content": "Größe?"}]}
    first = pb.GenerateRequest(model="m", chat=question, max_tokens=2, temperature=0)
    second = pb.GenerateRequest(model="m", chat=chat, max_tokens=9, temperature=0)
    assert mock.requests[:3] == [first, second, first]
    assert [request.prompt for request in mock.requests[3:]] == ["Größe?", ""]


@pytest.mark.parametrize("load", [["--rate", 200], ["--concurrency", 24, "--requests", 48]])
def test_requests_do_not_wait_for_each_other(load):
    everyone = threading.Barrier(24, timeout=TIMEOUT)
    with Mock(lambda *_: everyone.wait()) as mock:
        result = report(*mock.flags, "--requests", 24, *load, "--connections", 3)
    assert counts(result) == (len(mock.requests), 0, 0)
    assert (result["peak_open"], len(mock.peers)) == (24, 3)


def test_tells_refusals_from_failures_and_tries_nothing_twice(tmp_path):
    def misbehave(request, context):
        if request.prompt != "OK":
            context.abort(grpc.StatusCode[request.prompt], f"no. {len(mock.requests)}\x1b[2J")

    file = tmp_path / "codes.txt"
    file.write_text("OK\nRESOURCE_EXHAUSTED\nUNAVAILABLE\nUNAVAILABLE\nINTERNAL\n")
    with Mock(misbehave) as mock:
        flags = [*mock.flags, "--prompts", file, "--raw"]
        result = run(*flags)
        assert (result.returncode, len(mock.requests)) == (1, 5)
        assert "1 completed, 1 rejected, 3 failed" in result.stdout
        assert "2 UNAVAILABLE, the first: no. 3 [2J" in result.stdout
        assert "3 of 5 requests failed" in result.stderr
        only_refused = report(*flags, "--requests", 2)
    assert (counts(only_refused), only_refused["refusal_ms"]["count"]) == ((1, 1, 0), 1)


def test_a_server_that_hangs_does_not_hang_the_run():
    with Mock(lambda _, context: hold(context)) as mock:
        result = run(*mock.flags, "--concurrency", 2, "--requests", 4, "--timeout", 0.1, "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["failures"]["DEADLINE_EXCEEDED"]["count"] == 4


def test_ctrl_c_reports_what_there_is():
    held = threading.Event()

    def hold_the_third(_, context):
        if len(mock.requests) == 3:
            held.set()
            hold(context)

    with Mock(hold_the_third) as mock:
        command = [PROGRAM, *map(str, mock.flags), "--duration", str(TIMEOUT), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert held.wait(TIMEOUT)
            process.send_signal(signal.SIGINT)
            result = json.loads(process.communicate(timeout=TIMEOUT)[0])
    assert (process.returncode, counts(result)) == (0, (2, 0, 0))
    assert (result["interrupted"], result["cancelled"]) == (True, 1)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_a_sweep_draws_a_page_that_stands_alone(flags, tmp_path):
    path = tmp_path / "sweep.html"
    sweep = [*flags, *SHORT, "--sweep", "--duration", 0.2, "--steps", 3, "--html", path]
    result = report(*sweep, "--rate", 10, "--target-ttft-ms", 1e6)
    steps = [(step["rate"], step["completed"], step["miss"]) for step in result["steps"]]
    assert (steps, result["best_rate"]) == ([(10, 2, None), (20, 4, None), (40, 8, None)], 40)
    page = Page(path)
    assert "Load test of <b>&tiny" in page.text
    assert "is 40 requests/s" in page.text
    assert "svg" in page.tags
    # A reply that comes in one piece has no time between tokens.
    latencies = [step[key] for step in result["steps"] for key in ("ttft_ms", "itl_ms", "total_ms")]
    assert page.tags.count("circle") == 3 * sum(times["count"] > 0 for times in latencies) >= 18
    assert "script" not in page.tags
    assert not {"src", "href"} & page.attributes
    assert not re.search(r"url\(|@import", page.text)

    hopeless = run(*sweep, "--rate", 10, "--target-total-ms", 0.001)
    assert hopeless.returncode == 1
    assert "No rate met the target, down to 5 requests/s" in hopeless.stdout


def test_names_what_is_wrong_before_any_load(tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text('{"prompt": "a"}\n{"promt": "b"}\n')
    with Mock() as mock:
        flags = mock.flags
        assert f"{file}: line 2" in error(*flags, "--prompts", file)
        assert "cannot read" in error(*flags, "--prompts", tmp_path / "missing")
        assert "context of 512" in error(*flags, "--prompt-tokens", 500, "--new-tokens", 13)
        assert "cannot write" in error(*flags, "--sweep", "--html", tmp_path / "no/page.html")
        assert "excludes" in error(*flags, "--rate", 1, "--concurrency", 2, status=2)
        assert "--sweep" in error(*flags, "--html", tmp_path / "page.html", status=2)
    assert mock.requests == []
