"""What the metrics, the log and the dashboard show of requests."""

import json
import re

from harness import ROOT, Server, eventually, output

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_counts_waits_lengths_and_finish_reasons(roomy):
    with Server(roomy, "--max-batch", 1) as server:
        ask = {"tokens": {"ids": [5] * 30}, "ignore_eos": True}
        first = server.generate(**ask, max_tokens=7).token_ids[0]
        server.generate(**ask, stop_token_ids=[first])
        endless = server.stream(**ask)
        next(endless)
        queued = server.stream(**ask, max_tokens=1)
        eventually(lambda: server.metric("bitsift_requests_waiting") == 1)
        assert server.metric("bitsift_queue_time_seconds_count") == 3
        endless.cancel()
        list(queued)

        assert server.metric("bitsift_queue_time_seconds_count") == 4
        assert server.metric("bitsift_prompt_length_tokens_sum") == 90
        assert server.metric("bitsift_reply_length_tokens_bucket", le="5") == 2
        for reason, count in {"length": 2, "stop": 1, "cancelled": 1, "error": 0}.items():
            assert server.metric("bitsift_replies_total", finish_reason=reason) == count
        version = output("--version").split()[1]
        assert server.metric("bitsift_build_info", version=version) == 1


def test_the_log_has_the_trace_of_either_port(tiny):
    header = [("traceparent", f"00-{TRACE}-{PARENT}-01")]
    with Server(tiny) as server:
        server.generate(prompt="a", max_tokens=1, metadata=header)
        server.post("completions", {"prompt": "a"}, headers=header)
        server.post("completions", {"prompt": "a"}, headers={"traceparent": "my own words"})
    assert server.log.count(f" trace_id={TRACE} parent_id={PARENT}\n") == 2
    assert "my own" not in server.log


def test_the_dashboard_asks_only_for_metrics_that_there_are(tiny):
    dashboard = json.loads((ROOT / "docker/grafana/dashboard.json").read_text())
    asked = set(re.findall(r"\b(?:bitsift|process)_\w+", json.dumps(dashboard)))
    with Server(tiny) as server:
        offered = re.findall(r"# TYPE (\w+)", server.get("/metrics")[1])
    assert len(asked) > 20 and {name.removesuffix("_bucket") for name in asked} <= set(offered)
