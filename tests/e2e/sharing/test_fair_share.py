"""One tenant's flood beside another's request. check_fairness.py has the times."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

from harness import TIMEOUT, Server, bearer, eventually, failure, user

ENDLESS = {"prompt": "a", "ignore_eos": True}
# Its loops take most of the steps that a rendering may have.
SLOW_TEMPLATE = """\
{% for i in range(200000 if messages[0].content == 'slow' else 0) %}{{ '' }}{% endfor %}\
{{ messages[0].content }}"""


def post_and_leave_open(server, path, fields, key):
    body = json.dumps(fields)
    client = socket.create_connection(server.url.removeprefix("http://").split(":"), TIMEOUT)
    head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    return client


def test_a_tenant_that_fills_the_batch_and_the_queue_keeps_no_other_waiting(roomy):
    with Server(roomy, "--max-batch", 2, "--max-queue", 2) as server:
        flood = [server.stream(**ENDLESS, metadata=bearer("heavy")) for _ in range(4)]
        eventually(lambda: server.metric("bitsift_requests_waiting") == 2)
        refusal = failure(server.generate, **ENDLESS, metadata=bearer("heavy"))
        assert refusal[0] == "RESOURCE_EXHAUSTED"
        assert server.generate(**ENDLESS, max_tokens=5, metadata=bearer("light")).token_ids
        assert not any(call.done() for call in flood)
        for call in flood:
            call.cancel()


def test_a_lower_priority_goes_first_in_every_api(roomy):
    with Server(roomy, "--max-batch", 1) as server:
        lazy = server.stream(**ENDLESS, priority=5)
        next(lazy)
        assert server.generate(**ENDLESS, max_tokens=2).token_ids
        assert server.post("completions", ENDLESS | {"max_tokens": 2, "priority": 4})[0] == 200
        assert not lazy.done()
        lazy.cancel()
        status, answer = server.post("completions", ENDLESS | {"priority": 1 << 31})
        assert (status, answer["error"]["param"]) == (400, "priority")


def slow_server(tiny, *flags):
    (tiny / "slow.jinja").write_text(SLOW_TEMPLATE)
    return Server(tiny, "--chat-template", tiny / "slow.jinja", *flags)


def test_slow_templates_hold_up_no_probe_or_other_tenant_and_stop_with_their_clients(tiny):
    slow = user("slow") | {"max_tokens": 1}
    with slow_server(tiny) as server:
        flood = [post_and_leave_open(server, "/tokenize", slow, "heavy") for _ in range(400)]
        eventually(lambda: server.metric("bitsift_open_calls") > 300)
        fields = user("quick") | {"max_tokens": 1}
        assert server.post("chat/completions", fields, headers=bearer("light"))[0] == 200
        assert server.get("/livez")[0] == 200
        assert server.metric("bitsift_open_calls") > 200
        for client in flood:
            client.close()
        eventually(lambda: server.metric("bitsift_open_calls") == 0)
        assert server.metric("bitsift_requests_total", code="CANCELLED") > 200


def test_a_backlog_of_tokenizing_ends_with_the_grace_time(tiny):
    def tokenize(_):
        return server.http("POST", "/tokenize", json.dumps(user("slow"))).status

    with slow_server(tiny, "--grace-seconds", 0.1) as server, ThreadPoolExecutor(200) as pool:
        statuses = pool.map(tokenize, range(200))
        eventually(
            lambda: server.metric("bitsift_open_calls") + server.log.count("=Tokenize") >= 200
        )
        server.process.terminate()
        statuses = list(statuses)
        assert server.wait() == 0
    assert set(statuses) <= {200, 503} and statuses.count(503) > 100


def test_a_reply_with_no_length_of_its_own_ends_at_the_limit_on_logprobs(roomy):
    fields = user("Hi") | {"n": 100, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with Server(roomy) as server:
        status, answer = server.post("chat/completions", fields | {"max_tokens": 250})
        assert status == 400 and "could have 525000" in answer["error"]["message"]
        assert server.metric("bitsift_steps_total") == 0
        status, answer = server.post("chat/completions", fields)
        assert (status, answer["usage"]["completion_tokens"]) == (200, 24900)
