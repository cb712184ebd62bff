"""KServe v2 and Triton's extensions, through tritonclient."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import SMOL, TIMEOUT, Server, eventually
from test_openai import connect as connect_openai

PROMPT = "Once upon a time"


def connect(server):
    return triton.InferenceServerClient(
        server.address, channel_args=[("grpc.enable_http_proxy", 0)]
    )


def tensors(text=PROMPT, settings=None, **flags):
    values = {"text_input": text, **flags}
    if settings is not None:
        values["sampling_parameters"] = json.dumps(settings)
    inputs = []
    for name, value in values.items():
        kind, dtype = ("BOOL", bool) if isinstance(value, bool) else ("BYTES", object)
        inputs.append(
            triton.InferInput(name, [1], kind).set_data_from_numpy(np.array([value], dtype))
        )
    return inputs


def texts(result, name="text_output"):
    return [element.decode() for element in result.as_numpy(name)]


@pytest.fixture(scope="module")
def client(smol):
    with connect(smol) as client:
        yield client


def test_describes_the_server_and_its_model(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(SMOL) and client.is_model_ready(SMOL, "1")
    assert not client.is_model_ready("other") and not client.is_model_ready(SMOL, "2")
    assert "statistics" not in client.get_server_metadata().extensions
    config = client.get_model_config(SMOL).config
    assert config.model_transaction_policy.decoupled
    assert [one.name for one in config.input if not one.optional] == ["text_input"]
    inputs = client.get_model_metadata(SMOL).inputs
    assert [one.name for one in inputs] == [one.name for one in config.input]


def test_a_seeded_request_gives_one_text_through_all_three_apis(smol, client):
    settings = {"max_tokens": 20, "temperature": 0.9, "top_p": 0.95, "seed": 11}
    native = smol.generate(prompt=PROMPT, **settings).text
    assert native != smol.generate(prompt=PROMPT, **settings | {"seed": 12}).text
    with connect_openai(smol) as other:
        assert (
            other.completions.create(model=SMOL, prompt=PROMPT, **settings).choices[0].text
            == native
        )
    as_strings = {name: str(value) for name, value in settings.items()}
    for result in (
        client.infer(SMOL, tensors(settings=settings)),
        client.infer(SMOL, tensors(settings=as_strings)),
        client.infer(SMOL, tensors(), parameters=as_strings),
    ):
        assert texts(result) == [PROMPT + native]


def test_gives_the_outputs_that_are_asked_for(smol, client):
    extras = (
        "finish_reason",
        "cumulative_logprob",
        "logprobs",
        "num_input_tokens",
        "num_output_tokens",
    )
    flags = {f"return_{name}": True for name in extras} | {"exclude_input_in_output": True}
    result = client.infer(SMOL, tensors(settings={"max_tokens": 3, "n": 2, "seed": 0}, **flags))
    second = smol.generate(prompt=PROMPT, max_tokens=3, seed=1, logprobs=True)
    assert texts(result)[1] == second.text
    assert texts(result, "finish_reason") == ["length", "length"]
    assert result.as_numpy("cumulative_logprob")[1] == pytest.approx(sum(second.logprobs))
    positions = json.loads(texts(result, "logprobs")[1])
    assert [int(token) for position in positions for token in position] == second.token_ids
    assert list(result.as_numpy("num_input_tokens")) == [4]
    assert list(result.as_numpy("num_output_tokens")) == [3, 3]


def test_keeps_to_a_format(client):
    settings = {"structured_outputs": {"choice": [" red", " blue"]}}
    assert texts(client.infer(SMOL, tensors("It is", settings))) in (["It is red"], ["It is blue"])


def test_one_stream_carries_several_requests_and_outlives_a_bad_one(smol, client):
    responses = queue.Queue()
    client.start_stream(lambda result, error: responses.put((result, error)))
    client.async_stream_infer(SMOL, tensors(settings={"top_p": 2}), request_id="bad")
    for seed in range(4):
        inputs = tensors(settings={"max_tokens": 12, "seed": seed}, stream=True)
        client.async_stream_infer(SMOL, inputs, request_id=str(seed))
    assert "top_p must be" in responses.get(timeout=TIMEOUT)[1].message()

    replies, finished = dict.fromkeys("0123", ""), 0
    while finished < len(replies):
        result, _ = responses.get(timeout=TIMEOUT)
        response = result.get_response()
        replies[response.id] += texts(result)[0]
        finished += response.parameters["triton_final_response"].bool_param
    client.stop_stream()
    assert responses.empty()
    for seed, text in replies.items():
        assert text == smol.generate(prompt=PROMPT, max_tokens=12, seed=int(seed)).text


@pytest.mark.parametrize(
    ("model", "inputs", "status", "cause"),
    [
        ("other", tensors(), "NOT_FOUND", "other"),
        (SMOL, [], "INVALID_ARGUMENT", "text_input"),
        (SMOL, tensors(image="x"), "INVALID_ARGUMENT", 'no input "image"'),
        (SMOL, tensors(stream="yes"), "INVALID_ARGUMENT", "BOOL"),
        (SMOL, tensors(b"caf\xe9"), "INVALID_ARGUMENT", "UTF-8"),
        (SMOL, tensors(sampling_parameters="{"), "INVALID_ARGUMENT", "sampling_parameters"),
    ],
)
def test_says_what_is_wrong(client, model, inputs, status, cause):
    with pytest.raises(triton.InferenceServerException) as refusal:
        client.infer(model, inputs)
    assert refusal.value.status() == f"StatusCode.{status}"
    assert cause in refusal.value.message()


def test_a_request_that_is_too_large_to_read_keeps_its_id(smol):
    request = triton.service_pb2.ModelInferRequest(id="large", raw_input_contents=[bytes(2 << 20)])
    stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(smol.channel)
    (response,) = stub.ModelStreamInfer(iter([request]), timeout=TIMEOUT)
    assert response.infer_response.id == "large" and "far more" in response.error_message


def test_cancelling_a_stream_cancels_its_requests(roomy):
    with Server(roomy, "--context", 1 << 16) as server, connect(server) as client:
        client.start_stream(lambda result, error: None)
        for _ in range(2):
            client.async_stream_infer(
                "tiny", tensors("a", {"max_tokens": 60000, "ignore_eos": True})
            )
        eventually(lambda: server.metric("bitsift_requests_running") == 2)
        client.stop_stream(cancel_requests=True)
        eventually(lambda: server.metric("bitsift_requests_running") == 0)


def test_keys_guard_all_but_the_probes(tiny, tmp_path):
    (tmp_path / "keys").write_text("secret\n")
    with Server(tiny, "--api-keys-file", tmp_path / "keys") as server, connect(server) as client:
        assert client.is_server_ready()
        assert client.infer("tiny", tensors("a"), headers={"authorization": "Bearer secret"})
        for call in (
            lambda: client.infer("tiny", tensors()),
            lambda: client.get_model_config("tiny"),
        ):
            with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
                call()
        stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
        for _ in range(200):
            stub.ModelStreamInfer(iter([])).cancel()  # as the server refuses it
        errors = queue.Queue()
        client.start_stream(lambda result, error: errors.put(error))
        assert errors.get(timeout=TIMEOUT).status() == "StatusCode.UNAUTHENTICATED"
