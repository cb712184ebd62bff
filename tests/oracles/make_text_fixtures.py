"""Writes tests/fixtures/text, with what `tokenizers` and `transformers` make of each case.

The .jinja files there are inputs.
"""

import json
from pathlib import Path

from jinja_cases import JSON_CHAT, TEMPLATES, TOOL_TEMPLATES
from text_cases import (
    CHATS,
    Chat,
    to_transformers,
    write,
    write_cases,
    write_chats,
    write_config,
    write_expected,
)
from text_styles import AWKWARD, CHATML_TOKENS, STYLES, random_texts, train_byte_level
from transformers.utils.chat_template_utils import render_jinja_template

FIXTURES = Path(__file__).parents[1] / "fixtures/text"

PROSE = """The server reads a model from the disk, and then it answers the questions that the user
sends. Hello, world! You are a helpful assistant. The system keeps the weights packed in memory, and
there is nothing in the answer that the tokens of the question did not lead to. Once upon a time,
in 1234, they said that it's the other thing, and we don't think that this is the end of the story.
"""
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_tiny(folder: Path) -> None:
    write(folder / "tokenizer.json", train_byte_level([PROSE], 320, None, CHATML_TOKENS).to_str())
    config = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": CHATML}
    write(folder / "tokenizer_config.json", json.dumps(config, indent=2))
    write(folder / "generation_config.json", json.dumps({"eos_token_id": 2}, indent=2))


def write_renderings(path: Path, chat: Chat, templates: list[str]) -> None:
    messages, tools = to_transformers(chat)
    cases = []
    for template in templates:
        outputs, _ = render_jinja_template(
            [messages], tools, chat_template=template, add_generation_prompt=True
        )
        cases.append({"template": template, "output": outputs[0]})
    write_cases(path, {"chats": [chat], "renderings": cases})


def main() -> None:
    write_tiny(FIXTURES / "tiny")
    for name, train in STYLES.items():
        write(FIXTURES / name / "tokenizer.json", train([PROSE, *AWKWARD], 560).to_str())
    write_config(FIXTURES / "llama3", "<|begin_of_text|>", "<|eot_id|>")
    write_config(FIXTURES / "qwen2", None, "<|im_end|>")
    write_config(FIXTURES / "llama2", "<s>", "</s>")
    write_config(FIXTURES / "gemma", "<bos>", "<eos>")
    write_config(FIXTURES / "phi3", "<s>", "<|endoftext|>")
    write_config(FIXTURES / "tekken", "<s>", "</s>")
    for name in ["tiny", *STYLES]:
        write_expected(FIXTURES / name, [PROSE, *AWKWARD, *random_texts(12, seed=1)])
    write_chats(FIXTURES)
    write_renderings(FIXTURES / "renderings.json", CHATS[1], TEMPLATES)
    write_renderings(FIXTURES / "tool_renderings.json", JSON_CHAT, TOOL_TEMPLATES)


if __name__ == "__main__":
    main()
