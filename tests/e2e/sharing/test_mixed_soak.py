"""Tenants that use every API, and end calls in every way, while a model is often replaced.

SOAK_REQUESTS sets how many requests there are.
"""

import asyncio
import itertools
import json
import os
import random
import re
import shutil
from collections import Counter

import grpc
from harness import (
    TIMEOUT,
    Server,
    admin_pb,
    admin_services,
    bearer,
    eventually,
    pb,
    services,
    user,
)
from raw_http import Connection
from test_compression import infer_request
from tritonclient.grpc import service_pb2_grpc

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "2000"))
# A shorter run is all warm-up.
REQUESTS_FOR_MEMORY = 50_000
REQUESTS_PER_REPLACEMENT = min(2000, REQUESTS // 10)
CLIENTS = 24
KEYS = ("ann", "ann", "ann", "bob", "cy", "dee")
SENTENCE = "the quick brown fox jumps over a lazy dog and runs far away"
WORDS = SENTENCE.split()
ENDINGS = {"read": 85, "cancel": 8, "drop": 7}


def text_of_events(body, pick):
    events = [json.loads(data) for data in re.findall(rb"^data: (\{.*)$", body, re.MULTILINE)]
    assert not any("error" in event for event in events), body
    return "".join(pick(event) or "" for event in events)


def chat_text(event):
    return "".join(choice["delta"].get("content") or "" for choice in event["choices"])


# For each API: its path, a request's own fields, and the text of its answer.
HTTP = {
    "completions": (
        "/v1/completions",
        lambda text: {"prompt": text, "max_tokens": 5},
        lambda body: json.loads(body)["choices"][0]["text"],
    ),
    "chat": (
        "/v1/chat/completions",
        lambda text: user(text) | {"max_tokens": 5, "stream": True},
        lambda body: text_of_events(body, chat_text),
    ),
    # There are more formats than the server keeps.
    "format": (
        "/v1/completions",
        lambda text: {"prompt": "a", "guided_regex": f"{text[:9]}[a-z]{{{len(text) % 4}}}"},
        lambda body: json.loads(body)["choices"][0]["text"],
    ),
    "responses": (
        "/v1/responses",
        lambda text: {"input": text, "max_output_tokens": 5},
        lambda body: [item["content"] for item in json.loads(body)["output"]],
    ),
    "messages": (
        "/v1/messages",
        lambda text: user(text) | {"max_tokens": 5, "stream": True},
        lambda body: text_of_events(body, lambda event: event.get("delta", {}).get("text")),
    ),
    "tokenize": (
        "/tokenize",
        lambda text: {"prompt": text},
        lambda body: json.loads(body)["tokens"],
    ),
}
APIS = [*HTTP, "generate", "score", "infer", "stream_infer"]


class Client:
    def __init__(self, server, seed):
        self.dice = random.Random(seed)
        self.key = KEYS[seed % len(KEYS)]
        self.http = Connection(server)
        self.address = server.address
        self.connect()

    def connect(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.aio.insecure_channel(self.address, options)
        self.stub = services.InferenceStub(self.channel)
        self.kserve = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    async def over_http(self, api, model, text, ending):
        path, fields, read = HTTP[api]
        settings = (
            {"temperature": 0, "priority": self.dice.randrange(2)} if api != "tokenize" else {}
        )
        await self.http.send(path, fields(text) | settings | {"model": model}, self.key)
        if ending == "read":
            status, body = await self.http.read_head(), await self.http.read_body()
            assert status == 200, body
            return read(body)
        await (self.http.read_head() if ending == "cancel" else asyncio.sleep(0))
        return self.http.drop()

    async def over_grpc(self, api, model, text, ending):
        options = {"timeout": TIMEOUT, "metadata": bearer(self.key)}
        if api == "generate":
            length = 5 if ending == "read" else 40
            request = pb.GenerateRequest(model=model, prompt=text, max_tokens=length, temperature=0)
            call = self.stub.Generate(request, **options)
        elif api == "score":
            call = self.stub.Score(pb.ScoreRequest(model=model, prompt=text), **options)
        else:
            request = infer_request(text)
            request.model_name = model
            request.parameters["temperature"].int64_param = 0
            if api == "infer":
                call = self.kserve.ModelInfer(request, **options)
            else:
                call = self.kserve.ModelStreamInfer(iter([request]), **options)
        if ending != "read":
            await asyncio.sleep(self.dice.random() / 200)
            # A new channel is slow to make.
            if ending == "drop" and self.dice.random() < 0.2:
                await self.channel.close()
                self.connect()
            call.cancel()
            return None
        if api == "generate":
            return [token async for piece in call for token in piece.token_ids]
        if api == "score":
            return list((await call).logprobs)
        if api == "infer":
            return list((await call).raw_output_contents)
        (reply,) = [one async for one in call]
        assert not reply.error_message
        return list(reply.infer_response.raw_output_contents)

    async def run(self, numbers, answers, outcomes):
        """A request must always get the answer that it first got."""
        for _ in numbers:
            api = self.dice.choice(APIS)
            (ending,) = self.dice.choices(list(ENDINGS), list(ENDINGS.values()))
            start = self.dice.randrange(len(WORDS))
            text = " ".join(WORDS[start : start + self.dice.randrange(1, 5)])
            model = self.dice.choice(["steady", "replaced"])
            ask = self.over_http if api in HTTP else self.over_grpc
            answer = await ask(api, model, text, ending)
            if ending == "read":
                assert answers.setdefault((api, text), answer) == answer, (api, text)
            outcomes[api, ending] += 1
        self.http.drop()
        await self.channel.close()


async def replace_models(server, outcomes, last):
    async with grpc.aio.insecure_channel(
        server.address, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        admin = admin_services.AdminStub(channel)
        request = admin_pb.LoadModelRequest(path="twin", name="replaced")
        for due in range(outcomes.total(), last, REQUESTS_PER_REPLACEMENT):
            while outcomes.total() < due:
                await asyncio.sleep(0.02)
            assert (await admin.LoadModel(request, metadata=bearer("root"))).replaced


async def soak(server, requests, answers, outcomes):
    """Returns the server's resident memory, once it is idle again."""
    numbers = itertools.islice(itertools.count(), requests)
    clients = [Client(server, outcomes.total() + i) for i in range(CLIENTS)]
    await asyncio.gather(
        replace_models(server, outcomes, outcomes.total() + requests),
        *(client.run(numbers, answers, outcomes) for client in clients),
    )
    held = "open_calls key_open_calls requests_running requests_waiting kv_cache_usage_ratio"

    def metric(name):
        return server.metric(name, headers=bearer("root"))

    eventually(lambda: not any(metric(f"bitsift_{name}") for name in held.split()))
    eventually(lambda: metric("bitsift_retired_memory_bytes") == 0)
    return metric("process_resident_memory_bytes")


def test_loses_no_reply_and_keeps_no_page_call_or_memory(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "twin")
    (keys := tmp_path / "keys").write_text("".join(f"{key} name={key}\n" for key in set(KEYS)))
    (template := tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}:")
    flags = ["--api-keys-file", keys, "--admin-key", "root", "--admin-dir", tmp_path]
    flags += ["--max-batch", 8, "--kv-cache-mb", 1, "--threads", 1, "--log-level", "error"]
    for folder in (tiny, tmp_path / "twin"):
        shutil.copy(template, folder / "chat_template.jinja")
    answers, outcomes = {}, Counter()

    async def warm_up_and_soak():
        warm = await soak(server, REQUESTS // 10, answers, outcomes)
        return warm, await soak(server, REQUESTS, answers, outcomes)

    with Server(f"steady={tiny}", f"replaced={tiny}", *flags) as server:
        warm, after = asyncio.run(warm_up_and_soak())
    print(f"\n{outcomes.total()} requests, {len(answers)} different answers")
    print(f"resident: {warm / 2**20:.1f} MiB after warm-up, {after / 2**20:.1f} at the end")
    assert set(outcomes) == set(itertools.product(APIS, ENDINGS))
    assert " error " not in server.log
    if REQUESTS >= REQUESTS_FOR_MEMORY:
        assert after <= 1.05 * warm
