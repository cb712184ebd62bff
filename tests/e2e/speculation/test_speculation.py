"""Speculation changes no token, and says what it did."""

import json

import pytest
from harness import SMOL, Server, admin_pb, error, output, report, user
from varied_requests import SCHEMA, replies, varied_requests, with_text

NESTED = ["--quantize", "int4+4", "--context", 128]


@pytest.mark.parametrize(
    "family", ["models/llama", "models/gemma4_text", "models/nemotron_h", "mtp/qwen3_5"]
)
def test_replies_are_the_same_with_each_drafter_alone_and_together(family, tmp_path):
    model = with_text(family, tmp_path)
    requests = varied_requests(200, max_tokens=32, extras=({}, {}, {"weight_bits": 4}))
    with Server(model, *NESTED, "--speculate", "off") as server:
        expected, drafts, _ = replies(server, requests, at_once=8)
        assert drafts == 0
    runner = ["--speculate", "mtp"] if family.startswith("mtp") else ["--draft", model]
    for drafter in (["--speculate", "ngram"], runner):
        with Server(model, *NESTED, *drafter, "--draft-tokens", 5) as server:
            for at_once in (1, 12):
                actual, drafts, accepted = replies(server, requests, at_once)
                assert actual == expected
                assert 100 < accepted < drafts


def test_an_mtp_head_is_used_by_default(tmp_path):
    with Server(with_text("mtp/glm4_moe", tmp_path), "--draft-tokens", 2) as server:
        assert "from its MTP head" in server.log
        reply = server.generate(tokens={"ids": [1, 2, 3]}, max_tokens=4, ignore_eos=True)
    assert reply.usage.draft_tokens >= 2


def test_a_draft_model_shares_the_random_draws(tiny):
    with Server(tiny, "--draft", tiny, "--draft-tokens", 4) as server:
        usage = server.generate(prompt="Hi", max_tokens=60, ignore_eos=True, temperature=1).usage
    # A twin is always right. The few others are n-grams.
    assert usage.accepted_draft_tokens > 0.8 * usage.draft_tokens > 30


def test_a_real_model_copies_and_fills_in_a_schema_in_fewer_steps():
    line = "The quick brown fox jumps over the lazy dog, and then it runs into the dark forest. "
    with Server(SMOL, "--quantize", "int8", "--context", 512, "--draft-tokens", 8) as server:
        copy = server.generate(prompt=line * 3, max_tokens=40, temperature=0).usage
        assert copy.accepted_draft_tokens >= 30
        assert server.metric("bitsift_steps_total") <= 10
        assert server.metric("bitsift_draft_tokens_total") == copy.draft_tokens
        assert server.metric("bitsift_accepted_draft_tokens_total") == copy.accepted_draft_tokens

        # The prompt has no word of it, so only the format can have guessed the key.
        key = "approximate_population_of_the_city"
        schema = SCHEMA | {"properties": {key: {"type": "integer"}}, "required": [key]}
        response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        fields = user("Paris?") | {"response_format": response_format, "max_tokens": 24}
        for _ in range(2):  # The second finds its masks cached.
            _, reply = server.post("chat/completions", fields | {"temperature": 0})
        assert key in reply["choices"][0]["message"]["content"]
        assert reply["usage"]["draft_tokens"] >= reply["usage"]["accepted_draft_tokens"] >= 5


def test_speculation_is_on_by_default(tiny):
    with Server(tiny) as server:
        usage = server.generate(prompt="Hi", max_tokens=60, allowed_token_ids=[70]).usage
    assert usage.accepted_draft_tokens > 0


def test_bench_reports_drafts_only_when_asked(tiny, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The cat sat on the mat. " * 9)
    flags = ["bench", tiny, "--device", "cpu", "--prompt-tokens", 20, "--new-tokens", 30]
    assert report(*flags)["draft_tokens"] == 0
    flags += ["--text", text, "--draft", tiny, "--draft-tokens", 3]
    drafted = report(*flags)
    assert drafted["draft_tokens"] >= drafted["accepted_draft_tokens"] > 45
    assert "guesses were accepted, for 90 new tokens" in output(*flags)


def test_a_draft_model_that_cannot_serve_is_refused(tiny, tmp_path):
    serve = ["serve", tiny, "--device", "cpu", "--grpc", "127.0.0.1:0", "--http", "off"]
    assert "--draft: a draft model needs its target's tokenizer" in error(*serve, "--draft", SMOL)
    assert "--draft" in error(*serve, "--draft", tmp_path / "missing")
    assert "only with --speculate auto" in error(
        *serve, "--draft", tiny, "--speculate", "ngram", status=2
    )
    assert "MTP" in error(*serve, "--speculate", "mtp")


def test_the_draft_model_is_the_first_models(tiny):
    with Server(f"a={tiny}", f"b={tiny}", "--draft", tiny, "--log-format", "json") as server:
        rows = [json.loads(line) for line in server.lines]
    assert sum("draft model" in row.get("message", "") for row in rows) == 1


def test_off_overrides_a_draft_model_from_the_environment(tiny):
    with Server(tiny, "--speculate", "off", env={"BITSIFT_DRAFT": "/missing"}) as server:
        assert server.generate(prompt="aaaa", max_tokens=9, temperature=0).usage.draft_tokens == 0


def test_a_replacement_keeps_the_draft_model_if_it_has_its_tokenizer(tiny, tmp_path):
    other = with_text("models/qwen2", tmp_path)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    for one, another in zip("abcde", "ABCDE", strict=True):
        ids[one], ids[another] = ids[another], ids[one]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server(f"a={tiny}", "--draft", tiny, "--admin-dir", tmp_path) as server:
        server.admin.LoadModel(admin_pb.LoadModelRequest(name="a", path=tiny.name))
        server.admin.LoadModel(admin_pb.LoadModelRequest(name="a", path=other.name))
        server.await_line("a goes without --draft")
        assert server.log.count("from a draft model") == 2
