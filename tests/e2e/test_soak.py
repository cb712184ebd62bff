"""Many requests that end in every way leave nothing behind. SOAK_REQUESTS sets how many."""

import asyncio
import json
import os
import random
from collections import Counter

import grpc
import pytest
from harness import FIXTURES, TIMEOUT, Server, eventually, join, pb, services

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "2000"))
# A shorter run is all warm-up.
REQUESTS_FOR_MEMORY = 50_000
CLIENTS = 24
ENDINGS = {"read": 40, "score": 10, "cancel": 20, "deadline": 20, "stall": 5, "drop": 5, "burst": 1}
CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 128),
]


class Relay:
    """Passes connections on to the server, and can cut them with no goodbye."""

    def __init__(self, target):
        self.target = target.split(":")
        self.writers = []

    async def start(self):
        self.server = await asyncio.start_server(self.serve, "127.0.0.1", 0)
        return f"127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*self.target)
        self.writers += [writer, far_writer]
        copies = self.copy(reader, far_writer), self.copy(far_reader, writer)
        await asyncio.gather(*copies, return_exceptions=True)

    @staticmethod
    async def copy(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)

    def cut(self):
        while self.writers:
            self.writers.pop().transport.abort()


def prompt(dice):
    shared = [dice.randrange(8)] * dice.randrange(50)
    return {"ids": shared + [dice.randrange(200) for _ in range(dice.randrange(1, 20))]}


async def ask(stub, dice, ending):
    if ending == "score":
        await stub.Score(pb.ScoreRequest(tokens=prompt(dice)), timeout=TIMEOUT)
        return
    tokens = dice.randrange(1, {"read": 24, "burst": 300}.get(ending, 100))
    request = pb.GenerateRequest(
        tokens=prompt(dice), max_tokens=tokens, ignore_eos=True, logprobs=True
    )
    call = stub.Generate(request, timeout=dice.random() / 50 if ending == "deadline" else TIMEOUT)
    if ending in ("read", "burst", "deadline"):
        assert len(join([piece async for piece in call]).token_ids) == tokens
        return
    for _ in range(dice.randrange(3) if ending == "cancel" else 1):
        await call.read()
    if ending == "cancel":
        call.cancel()
    return call


async def client(address, seed, requests, outcomes):
    dice = random.Random(seed)
    relay = Relay(address)
    relay_address = await relay.start()
    stalled = []
    async with grpc.aio.insecure_channel(address, CHANNEL) as channel:
        stub = services.InferenceStub(channel)
        for ending in dice.choices(list(ENDINGS), list(ENDINGS.values()), k=requests):
            try:
                if ending == "drop":
                    async with grpc.aio.insecure_channel(relay_address, CHANNEL) as doomed:
                        try:
                            call = await ask(services.InferenceStub(doomed), dice, ending)
                        finally:
                            relay.cut()
                        call.cancel()
                elif ending == "stall":
                    stalled.append(await ask(stub, dice, ending))
                    if len(stalled) > 4:
                        stalled.pop(0).cancel()
                elif ending == "burst":
                    await asyncio.gather(*(ask(stub, dice, ending) for _ in range(12)))
                else:
                    await ask(stub, dice, ending)
                outcomes[ending, "OK"] += 1
            except grpc.aio.AioRpcError as failure:
                outcomes[ending, failure.code().name] += 1
    relay.server.close()


async def soak(server, requests, first_seed, outcomes):
    """Returns the server's resident memory, once it is idle again."""
    each = -(-requests // CLIENTS)
    await asyncio.gather(
        *(client(server.address, first_seed + i, each, outcomes) for i in range(CLIENTS))
    )
    held = ("open_calls", "requests_running", "requests_waiting", "kv_cache_usage_ratio")
    eventually(lambda: not any(server.metric(f"bitsift_{name}") for name in held))
    return server.metric("process_resident_memory_bytes")


# With these layers the cache holds few requests, so that they preempt each other. The second is a
# hybrid, whose recurrent states and snapshots take pages too.
@pytest.mark.parametrize(("family", "layers"), [("llama", 6), ("qwen3_next", 3)])
def test_leaves_no_page_no_call_and_no_memory_behind(tiny, family, layers):
    outcomes = Counter()

    async def warm_up_and_soak():
        warm = await soak(server, REQUESTS // 10, 0, outcomes)
        return warm, await soak(server, REQUESTS, CLIENTS, outcomes)

    config = json.loads((FIXTURES / "models" / family / "config.json").read_text())
    (tiny / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    limits = ["--random-weights", "--kv-cache-mb", 2, "--kv-cache", "f32", "--threads", 1]
    # Its twin guesses well, and n-grams badly.
    drafts = ["--draft", tiny, "--draft-tokens", 3]
    with Server(tiny, *limits, *drafts, "--log-level", "error") as server:
        probe = {"tokens": {"ids": [3] * 40}, "max_tokens": 20, "ignore_eos": True}
        before = server.generate(**probe).token_ids
        warm, after = asyncio.run(warm_up_and_soak())
        preemptions = server.metric("bitsift_preemptions_total")
        print(f"\n{dict(outcomes)}\n{preemptions:.0f} preemptions")
        print(f"resident: {warm / 2**20:.1f} MiB after warm-up, {after / 2**20:.1f} at the end")
        assert server.generate(**probe).token_ids == before
        assert server.metric("bitsift_accepted_draft_tokens_total") > 0
    assert set(outcomes) - {("deadline", "OK")} == {
        *((ending, "OK") for ending in ENDINGS if ending != "deadline"),
        ("deadline", "DEADLINE_EXCEEDED"),
    }
    if REQUESTS >= REQUESTS_FOR_MEMORY:
        assert preemptions > 0
        assert after <= 1.05 * warm
