"""Times one tenant's short request and /livez, alone and beside each of another's floods.

It takes about two minutes, on a machine that is otherwise idle:

    PYTHONPATH=tests/e2e .venv/bin/python tests/e2e/sharing/check_fairness.py [FLOOD...]
"""

import asyncio
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import SMOL, Server, eventually, user
from raw_http import Connection

ROUNDS = 2
SAMPLES = 6
SLOWEST_PROBE = 0.1
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TEMPLATE = """\
{% for i in range(200000 if messages[0].content == 'slow' else 0) %}{{ '' }}{% endfor %}\
{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
<|im_start|>assistant\n"""
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SHORT = {
    "text": lambda i: user(f"{i}. Name a city.") | {"max_tokens": 8, "ignore_eos": True},
    "schema": lambda i: (
        user(f"{i}. Name a city.") | {"max_tokens": 8, "min_tokens": 8, "guided_json": SCHEMA}
    ),
}
PROSE = b"It was the best of times, it was the worst of times. " * 18000


def large_schema(i):
    text = {"type": "string", "pattern": "^[a-z ]+$", "maxLength": 200}
    return {"type": "object", "properties": {f"field{i}_{n}": text for n in range(40)}}


# Each has so many connections, which ask again at once.
FLOODS = {
    "choices": (
        3,
        COMPLETIONS,
        lambda i: {"prompt": "A", "n": 128, "max_tokens": 200, "ignore_eos": True},
    ),
    "prompts": (64, COMPLETIONS, lambda i: {"prompt": [9 + i % 40000] * 1900, "max_tokens": 4}),
    "masks": (
        1,
        CHAT,
        lambda i: user("Go on.") | {"n": 48, "guided_regex": r"([a-z]+ ?){1,1000}\."},
    ),
    "templates": (64, CHAT, lambda i: user("slow") | {"max_tokens": 1}),
    "tokenizing": (64, "/tokenize", lambda i: b'{"prompt": "%s"}' % PROSE),
    "schemas": (
        200,
        CHAT,
        lambda i: user("Go on.") | {"max_tokens": 50, "guided_json": large_schema(i)},
    ),
    "calls": (1000, COMPLETIONS, lambda i: {"prompt": "A", "max_tokens": 30, "ignore_eos": True}),
}
numbers = itertools.count()


async def flood(server, path, fields):
    connection = Connection(server)
    try:
        while True:
            status, body = await connection.ask(path, fields(next(numbers)), "heavy")
            assert status in (200, 429), body
            if status == 429:
                await asyncio.sleep(0.5)
    finally:
        connection.drop()


async def timed(connection, *request):
    start = time.perf_counter()
    status, body = await connection.ask(*request)
    assert status == 200, body
    return time.perf_counter() - start


async def probe(server, times):
    while True:
        connection = Connection(server)
        times.append(await timed(connection, "/livez"))
        connection.drop()
        await asyncio.sleep(0.05)


async def sample(server, times):
    connection = Connection(server)
    for _, kind in itertools.product(range(SAMPLES), SHORT):
        fields = SHORT[kind](100_000 + next(numbers)) | {"temperature": 0}
        times[kind].append(await timed(connection, CHAT, fields, "light"))
        await asyncio.sleep(0.03)
    connection.drop()


def steps_so_far(server):
    return server.metric("bitsift_steps_total"), server.metric("bitsift_step_seconds_total")


async def beside(server, name, times, probes):
    """Returns the mean time of the flood's own steps."""
    connections, path, fields = FLOODS[name]
    tasks = [asyncio.create_task(flood(server, path, fields)) for _ in range(connections)]
    await asyncio.sleep(1)
    tasks.append(asyncio.create_task(probe(server, probes)))
    before = steps_so_far(server)
    await asyncio.sleep(1.5)
    steps, seconds = (now - then for now, then in zip(steps_so_far(server), before, strict=True))
    await sample(server, times)
    for task in tasks:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return seconds / max(steps, 1)


def check(server, name):
    alone, shared = ({kind: [] for kind in SHORT} for _ in range(2))
    probes, steps = [], []
    for _ in range(ROUNDS):
        asyncio.run(sample(server, alone))
        steps.append(asyncio.run(beside(server, name, shared, probes)))
        eventually(lambda: server.metric("bitsift_open_calls") == 0)
    step = statistics.mean(steps)
    for kind in SHORT:
        usual, median, worst = (
            *map(statistics.median, (alone[kind], shared[kind])),
            max(shared[kind]),
        )
        times = f"{usual * 1e3:.0f} ms alone, {median * 1e3:.0f} beside, {worst * 1e3:.0f} at worst"
        yield f"{name}, {kind}: {times}; a step is {step * 1e3:.0f}", worst <= 3 * usual + step
    yield f"{name}, /livez: {max(probes) * 1e3:.0f} ms at worst", max(probes) <= SLOWEST_PROBE


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder) / "chat.jinja").write_text(TEMPLATE)
        flags = ["--quantize", "int8", "--chat-template", template, "--log-level", "error"]
        with Server(SMOL, *flags) as server:
            asyncio.run(sample(server, {kind: [] for kind in SHORT}))
            for name in sys.argv[1:] or FLOODS:
                for claim, met in check(server, name):
                    print("met:   " if met else "MISSED:", claim, flush=True)
                    missed += not met
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
