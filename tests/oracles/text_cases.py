"""Writes the expected.json that tests/server/text/oracle_test.cc reads from a model's folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast


def chat(*turns: tuple[str, str]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


CHATS = [
    chat(("user", "Hello!")),
    chat(("system", " Be brief.\n"), ("user", '\n  cafe\u0301 "\u4f60\u597d" \\ \U0001f600 \n')),
    chat(("user", "a"), ("assistant", "<think>\nhm\n</think>\n\nb"), ("user", "{{ c }} <b>")),
    chat(("system", "s"), ("user", "1"), ("assistant", " 2"), ("user", "")),
    chat(("user", "a"), ("assistant", "b"), ("tool", '{"r": "\u00e9\n"}'), ("tool", "2")),
    chat(("user", "a"), ("assistant", "<think>t</think>u")),
    chat(("narrator", "x")),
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


def chat_cases(folder: Path) -> list[object]:
    """`ids` is null where the template refuses the chat."""
    # AutoTokenizer may pick a class that overrides tokenizer.json: it drops SmolLM2's Digits step.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    cases: list[object] = []
    for messages in CHATS if tokenizer.chat_template else []:
        try:
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        except (TemplateError, TypeError):
            ids = None
        cases.append({"messages": messages, "ids": ids})
    return cases


def write_expected(folder: Path, texts: Sequence[str]) -> None:
    cases = {"texts": text_cases(folder, texts), "chats": chat_cases(folder)}
    write_cases(folder / "expected.json", cases)
