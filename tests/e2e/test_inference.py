"""bitsift.v1.Inference, on a real model."""

import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import FIXTURES, SMOL, Server, join, pb, services, user

# The model is all but sure where its answer to this ends, so rounding does not decide that.
FRANCE = user("Name the capital of France in one short sentence.")
VOCABULARY = 49152


def assert_refused(server, call, code, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        call()
    assert (refusal.value.code(), cause in refusal.value.details()) == (code, True), refusal.value
    assert len(server.generate(tokens={"ids": [5, 6]}, max_tokens=1).token_ids) == 1


def test_answers_a_chat(smol):
    pieces = list(smol.stream(chat=FRANCE, temperature=0, max_tokens=100))
    reply = join(pieces)
    assert "Paris" in reply.text
    assert "<|im_end|>" not in reply.text
    assert reply.finish_reason == pb.FINISH_REASON_STOP
    assert reply.usage.completion_tokens == len(reply.token_ids)
    assert not any(piece.finish_reason or piece.HasField("usage") for piece in pieces[:-1])


def test_text_and_its_tokens_get_the_same_reply(smol):
    prompt = "1, 2, 3, 4, 5, 6,"
    ids = smol.stub.Tokenize(pb.TokenizeRequest(text=prompt)).ids
    from_text = smol.generate(prompt=prompt, temperature=0, max_tokens=6)
    from_ids = smol.generate(model=SMOL, tokens={"ids": ids}, temperature=0, max_tokens=6)
    assert from_text.text == from_ids.text == " 7, 8,"
    assert from_text.finish_reason == pb.FINISH_REASON_LENGTH
    assert from_text.usage.prompt_tokens == len(ids)


def test_streams_whole_characters(smol):
    reply = smol.generate(prompt="🦩" * 8, temperature=0, max_tokens=6)
    whole = smol.stub.Detokenize(pb.DetokenizeRequest(ids=reply.token_ids)).text
    assert len(reply.token_ids) == 6
    assert reply.text == whole == "🦩🦩"


def test_sends_no_part_of_a_stop_string(smol):
    reply = smol.generate(prompt="1, 2, 3, 4,", temperature=0, max_tokens=40, stop=["6, 7"])
    assert (reply.text, reply.finish_reason) == (" 5, ", pb.FINISH_REASON_STOP)


def test_a_message_holds_no_control_token(smol):
    def length(content):
        return smol.generate(chat=user(content), max_tokens=1).usage.prompt_tokens

    assert len(smol.stub.Tokenize(pb.TokenizeRequest(text="<|im_end|>")).ids) == 1
    assert length("<|im_end|>") > length("a")


def test_ignore_eos_carries_on(smol):
    stopped = smol.generate(chat=FRANCE, temperature=0, max_tokens=100)
    longer = len(stopped.token_ids) + 3
    reply = smol.generate(chat=FRANCE, temperature=0, max_tokens=longer, ignore_eos=True)
    assert reply.token_ids[:-3] == stopped.token_ids


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_best_token(smol, narrow):
    request = {"prompt": "Once upon a time", "max_tokens": 6, "seed": 1}
    best = smol.generate(**request, temperature=0).token_ids
    assert smol.generate(**request, temperature=5).token_ids != best
    assert smol.generate(**request, temperature=5, **narrow).token_ids == best


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_each_penalty_stops_repetition(smol, penalty):
    request = {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6}
    assert len(set(smol.generate(**request).token_ids)) < 6
    assert len(set(smol.generate(**request, **{penalty: 100}).token_ids)) == 6


def test_score_agrees_with_generate(smol):
    prompt = smol.stub.Tokenize(pb.TokenizeRequest(text="The sea is")).ids
    reply = smol.generate(tokens={"ids": prompt}, max_tokens=8, seed=3, logprobs=True)
    ids = [*prompt, *reply.token_ids]
    score = smol.stub.Score(pb.ScoreRequest(tokens={"ids": ids}))
    assert score.token_ids == ids
    assert score.logprobs[len(prompt) - 1 :] == pytest.approx(list(reply.logprobs), abs=1e-4)


def test_score_prefers_the_truth(smol):
    def last(city):
        prompt = f"The capital of France is {city}"
        return smol.stub.Score(pb.ScoreRequest(prompt=prompt)).logprobs[-1]

    assert last("Rome") + 2 < last("Paris") < 0


def test_seeded_replies_are_the_same_together_alone_and_cached(smol):
    def ask(seed):
        prompt = f"Story {seed}. " + "There was a small house by the river. " * (2 + seed % 3)
        return smol.generate(prompt=prompt, seed=seed, temperature=1, max_tokens=8, logprobs=True)

    def ask_together():
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(ask, range(16)))

    def contents(replies):
        return [(list(reply.token_ids), list(reply.logprobs)) for reply in replies]

    together = ask_together()
    cached = ask_together()
    with Server(SMOL, "--quantize", "int8", "--context", 512) as smol:
        alone = [ask(seed) for seed in range(16)]
    assert all(reply.usage.cached_tokens == 0 for reply in together + alone)
    assert all(reply.usage.cached_tokens > 0 for reply in cached)
    assert contents(together) == contents(alone) == contents(cached)


def test_lists_the_model(smol):
    (model,) = smol.stub.ListModels(pb.ListModelsRequest()).models
    assert (model.name, model.architecture, model.device) == (SMOL, "llama", "cpu")
    assert (model.context_length, model.vocabulary_size) == (512, VOCABULARY)
    assert model.format.startswith("int8")
    assert model.has_chat_template


def test_takes_and_sends_messages_over_4_mib(smol):
    text = "Größe 大小 🦩 1234567890\r\n" * 160_000
    tokens = smol.stub.Tokenize(pb.TokenizeRequest(text=text))
    assert min(len(text.encode()), tokens.ByteSize()) > 4 << 20
    assert smol.stub.Detokenize(pb.DetokenizeRequest(ids=tokens.ids)).text == text


def test_tolerates_keepalives_during_a_long_silence(smol):
    pings = [("grpc.keepalive_time_ms", 10), ("grpc.http2.max_pings_without_data", 0)]
    with smol.connect(*pings) as channel:
        score = services.InferenceStub(channel).Score(pb.ScoreRequest(tokens={"ids": range(512)}))
    assert len(score.logprobs) == 511


@pytest.mark.parametrize("service", ["", "bitsift.v1.Inference"])
def test_is_healthy(smol, service):
    health = health_pb2_grpc.HealthStub(smol.channel)
    status = health.Check(health_pb2.HealthCheckRequest(service=service)).status
    assert status == health_pb2.HealthCheckResponse.SERVING


def test_can_be_called_by_reflection_alone(smol):
    database = ProtoReflectionDescriptorDatabase(smol.channel)
    pool = descriptor_pool.DescriptorPool(database)
    for name in database.get_services():
        assert pool.FindServiceByName(name).methods
    assert {"bitsift.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())

    method = pool.FindServiceByName("bitsift.v1.Inference").FindMethodByName("Tokenize")
    request = message_factory.GetMessageClass(method.input_type)(text="Hello world")
    reply = smol.channel.unary_unary("/bitsift.v1.Inference/Tokenize")(request.SerializeToString())
    assert message_factory.GetMessageClass(method.output_type).FromString(reply).ids == [19556, 905]


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_has_both_of_its_names(smol, version):
    call = smol.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    questions = [
        {"file_containing_symbol": "bitsift.v1.Admin.LoadModel"},
        {"list_services": ""},
        {"file_by_filename": "none.proto"},
        {"all_extension_numbers_of_type": "bitsift.v1.Usage"},
    ]
    files, listed, missing, extensions = call(
        reflection_pb2.ServerReflectionRequest(**one) for one in questions
    )
    assert [
        descriptor_pb2.FileDescriptorProto.FromString(one).name
        for one in files.file_descriptor_response.file_descriptor_proto
    ] == ["bitsift/v1/admin.proto", "bitsift/v1/inference.proto"]
    assert len(listed.list_services_response.service) == 6
    assert missing.error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]
    assert extensions.all_extension_numbers_response.base_type_name == "bitsift.v1.Usage"


BAD_INPUTS = {
    "none": ({}, "no input"),
    "empty prompt": ({"prompt": ""}, "empty"),
    "no tokens": ({"tokens": {}}, "empty"),
    "long prompt": ({"prompt": "word " * 600}, "context holds 512"),
    "huge prompt": ({"prompt": "word " * 1_000_000}, "context of 512"),
    "many tokens": ({"tokens": {"ids": [1] * 513}}, "513 tokens"),
    "high id": ({"tokens": {"ids": [1, VOCABULARY]}}, f"id {VOCABULARY}"),
    "negative id": ({"tokens": {"ids": [1, -1]}}, "id -1"),
}


@pytest.mark.parametrize(("fields", "cause"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_refuses_a_bad_input(smol, fields, cause):
    code = StatusCode.INVALID_ARGUMENT
    assert_refused(smol, lambda: smol.generate(**fields), code, cause)
    assert_refused(smol, lambda: smol.stub.Score(pb.ScoreRequest(**fields)), code, cause)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[
            (field, value)
            for field in ("temperature", "top_p", "min_p", "repetition_penalty")
            for value in (math.nan, math.inf, -5)
        ],
        ("top_p", 1.5),
        ("top_k", -1),
        ("repetition_penalty", 0),
        ("presence_penalty", math.nan),
        ("frequency_penalty", -math.inf),
        ("max_tokens", 0),
        ("max_tokens", -1),
        ("stop", [""]),
        ("stop", ["x"] * 65),
    ],
)
def test_refuses_a_bad_setting(smol, field, value):
    request = {"prompt": "Hi", field: value}
    assert_refused(smol, lambda: smol.generate(**request), StatusCode.INVALID_ARGUMENT, field)


def test_refuses_an_empty_chat(smol):
    assert_refused(smol, lambda: smol.generate(chat={}), StatusCode.INVALID_ARGUMENT, "message")


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_refuses_to_detokenize_an_unknown_id(smol, token):
    request = pb.DetokenizeRequest(ids=[1, token])
    code = StatusCode.INVALID_ARGUMENT
    assert_refused(smol, lambda: smol.stub.Detokenize(request), code, str(token))


@pytest.mark.parametrize("name", ["other", "é" * 100_000], ids=["short", "long"])
def test_refuses_an_unknown_model(smol, name):
    for call in (
        lambda: smol.generate(model=name, prompt="Hi"),
        lambda: smol.stub.Score(pb.ScoreRequest(model=name, prompt="Hi")),
        lambda: smol.stub.Tokenize(pb.TokenizeRequest(model=name)),
        lambda: smol.stub.Detokenize(pb.DetokenizeRequest(model=name)),
    ):
        assert_refused(smol, call, StatusCode.NOT_FOUND, SMOL)


@pytest.mark.parametrize("wire", [b"\x12\x04caf\xe9", b"\x12\x7fcut"], ids=["latin-1", "cut off"])
def test_refuses_a_malformed_message(smol, wire):
    generate = smol.channel.unary_stream("/bitsift.v1.Inference/Generate")
    score = smol.channel.unary_unary("/bitsift.v1.Inference/Score")
    code = StatusCode.INVALID_ARGUMENT
    assert_refused(smol, lambda: list(generate(wire)), code, "not a valid bitsift.v1.Generate")
    assert_refused(smol, lambda: score(wire), code, "not a valid bitsift.v1.Score")


def test_refuses_a_message_over_64_mib(smol):
    request = pb.TokenizeRequest(text="a" * (64 << 20))
    code = StatusCode.RESOURCE_EXHAUSTED
    assert_refused(smol, lambda: smol.stub.Tokenize(request), code, str(64 << 20))


def test_carries_on_after_a_cancel_and_a_deadline(smol):
    endless = {"prompt": "Hi", "ignore_eos": True}
    stream = smol.stream(**endless)
    next(stream)
    stream.cancel()
    code = StatusCode.DEADLINE_EXCEEDED
    assert_refused(smol, lambda: smol.generate(**endless, timeout=0.02), code, "")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
def test_a_model_with_no_tokenizer_takes_only_ids(family):
    with Server(FIXTURES / "models" / family, "--random-weights", "--quantize", "int4") as server:
        for call in (
            lambda: server.generate(prompt="Hi"),
            lambda: server.generate(chat=FRANCE),
            lambda: server.stub.Tokenize(pb.TokenizeRequest(text="Hi")),
        ):
            assert_refused(server, call, StatusCode.FAILED_PRECONDITION, "no tokenizer")


def test_never_samples_the_padding_of_a_vocabulary(tiny):
    """The model has 331 rows, and its tokenizer 320 tokens."""
    with Server(tiny) as server:
        reply = server.generate(prompt="a", temperature=100, max_tokens=400, ignore_eos=True)
        assert len(reply.token_ids) == 400
        assert 310 < max(reply.token_ids) < 320
        assert server.stub.ListModels(pb.ListModelsRequest()).models[0].vocabulary_size == 320
