"""Writes the expected.json that tests/server/text/oracle_test.cc reads from a model's folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

# A chat in the shape of bitsift.v1.Chat, where schemas and arguments are JSON text.
Chat = dict[str, Any]


def chat(*turns: tuple[str, str] | dict[str, Any], tools: Sequence[object] = ()) -> Chat:
    messages = [{"role": t[0], "content": t[1]} if isinstance(t, tuple) else t for t in turns]
    return {"messages": messages} | ({"tools": list(tools)} if tools else {})


def calls(content: str, *arguments: str) -> dict[str, Any]:
    made = [
        {"id": f"call0000{i}", "name": "forecast", "arguments": text}
        for i, text in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(index: int, content: str) -> dict[str, Any]:
    return {"role": "tool", "content": content, "tool_call_id": f"call0000{index}"}


FORECAST = {
    "name": "forecast",
    "description": 'The "weather" <soon>, in \u00b0C & more.\n',
    "parameters": """{"type": "object", "required": ["city"], "properties": {
        "unit": {"type": "string", "enum": ["K", "\u00b0C"], "description": "It's\\tone"},
        "city": {"description": "Where", "type": "string"},
        "Days": {"type": "array", "items": {"type": "integer"}, "description": "When"},
        "risk": {"type": "number", "minimum": 1e-7, "default": 1.0, "description": "How"}}}""",
}
CLOCK = {
    "name": "read_clock",
    "description": "The time",
    "parameters": '{"type": "object", "properties": {}}',
}
TOOLS = [FORECAST, CLOCK]
OSLO = (
    '{"unit": "\u00b0C", "city": "Oslo", "Days": [1, 2], "risk": 0.50, "x": {"b": null, "a": true}}'
)
# For the tools, the calls and the results: a word that only they have.
TRACES = ["read_clock", "Oslo", "drizzle"]

CHATS = [
    chat(("user", "Hello!")),
    chat(("system", " Be brief.\n"), ("user", '\n  cafe\u0301 "\u4f60\u597d" \\ \U0001f600 \n')),
    chat(("user", "a"), ("assistant", "<think>\nhm\n</think>\n\nb"), ("user", "{{ c }} <b>")),
    chat(("system", "s"), ("user", "1"), ("assistant", " 2"), ("user", "")),
    chat(("user", "a"), ("assistant", "b"), ("tool", '{"drizzle": "\u00e9\n"}'), ("tool", "2")),
    chat(("user", "a"), ("assistant", "<think>t</think>u")),
    chat(("narrator", "x")),
    chat(("user", "Rain?"), tools=TOOLS),
    chat(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), tools=TOOLS),
    chat(("user", "Rain?"), calls("", OSLO), result(0, "drizzle"), tools=TOOLS),
    chat(
        ("system", "s"),
        ("user", "a"),
        calls("Wait.", OSLO, "{}"),
        result(0, '{"sky": "drizzle"}'),
        result(1, "7"),
        ("assistant", "b"),
        ("user", "c"),
    ),
]


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")


def write_cases(path: Path, lists: Mapping[str, Sequence[object]]) -> None:
    """Writes JSON with one case a line, so that a change shows as one."""
    members = (
        f'"{key}": [\n'
        + ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
        + "]"
        for key, cases in lists.items()
    )
    write(path, "{" + ",\n".join(members) + "}")


def write_config(folder: Path, bos: str | None, eos: str) -> None:
    config = {"bos_token": bos, "eos_token": eos}
    write(folder / "tokenizer_config.json", json.dumps(config))


def text_cases(folder: Path, texts: Sequence[str]) -> list[object]:
    """`decoded` is left out where it is the text."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    cases: list[object] = []
    for text in texts:
        ids = tokenizer.encode(text).ids
        decoded = tokenizer.decode(ids, skip_special_tokens=True)
        cases.append({"text": text, "ids": ids} | ({} if decoded == text else {"decoded": decoded}))
    return cases


def to_transformers(source: Chat) -> tuple[list[Any], list[Any] | None]:
    """The messages and tools that apply_chat_template takes."""

    def convert(message: dict[str, Any]) -> dict[str, Any]:
        made = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": json.loads(call["arguments"])},
            }
            for call in message.get("tool_calls", [])
        ]
        return message | ({"tool_calls": made} if made else {})

    tools = [
        {"type": "function", "function": tool | {"parameters": json.loads(tool["parameters"])}}
        for tool in source.get("tools", [])
    ]
    return [convert(message) for message in source["messages"]], tools or None


def chat_case(tokenizer: PreTrainedTokenizerFast, source: Chat) -> dict[str, object]:
    """The ids of the prompt; or, where there should be none, words of our refusal."""
    messages, tools = to_transformers(source)
    try:
        text = tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError):
        return {"refusal": "chat template"}
    if any(trace in json.dumps(source) and trace not in text for trace in TRACES):
        return {"refusal": "chat template ignores"}
    return {"ids": tokenizer.encode(text, add_special_tokens=False)}


def chat_cases(folder: Path) -> list[object]:
    """One for each of CHATS."""
    # AutoTokenizer may pick a class that overrides tokenizer.json: it drops SmolLM2's Digits step.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return [chat_case(tokenizer, source) for source in CHATS if tokenizer.chat_template]


def write_chats(root: Path) -> None:
    write_cases(root / "chats.json", {"chats": CHATS})


def write_expected(folder: Path, texts: Sequence[str]) -> None:
    cases = {"texts": text_cases(folder, texts), "chats": chat_cases(folder)}
    write_cases(folder / "expected.json", cases)
