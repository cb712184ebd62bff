"""Writes tests/fixtures/text: what `tokenizers`, `tiktoken` and `transformers` make of each case.

The .jinja files there are inputs.
"""

import base64
import json
import random
from pathlib import Path

import tiktoken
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
from text_styles import (
    AWKWARD,
    CHATML_TOKENS,
    KIMI_SPLIT,
    SPLITS,
    STYLES,
    random_texts,
    train_byte_level,
)
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers.utils.chat_template_utils import render_jinja_template

FIXTURES = Path(__file__).parents[1] / "fixtures/text"

PROSE = """The server reads a model from the disk, and then it answers the questions that the user
sends. Hello, world! You are a helpful assistant. The system keeps the weights packed in memory, and
there is nothing in the answer that the tokens of the question did not lead to. Once upon a time,
in 1234, they said that it's the other thing, and we don't think that this is the end of the story.
"""
# Han beside other letters, its shared punctuation, and the kinds of line end.
MIXED = "ab\u4e2d\u6587Cd\u3002\u4e2d\u3001\u3005\u30fc\u304b12345 .x/\n/ a \r\n\r\n b!\r\r\n\n"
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


def write_tiktoken(folder: Path) -> None:
    """Its ranks are shuffled, so that tokens also form from parts of higher rank, or not at all."""
    texts = [PROSE, MIXED, *AWKWARD]
    rng = random.Random(0)
    words = [word.encode() for text in texts for word in text.replace(" ", "| ").split("|")]
    runs = {
        word[i : i + n] for word in words for n in range(2, 6) for i in range(len(word) - n + 1)
    }
    chosen = rng.sample(sorted(runs), len(runs) // 3)
    ranks = {token: i for i, token in enumerate([*(bytes([b]) for b in range(256)), *chosen])}
    lines = (f"{base64.b64encode(token).decode()} {rank}" for token, rank in ranks.items())
    write(folder / "tiktoken.model", "\n".join(lines))

    added = {text: len(ranks) + 3 * i for i, text in enumerate([*CHATML_TOKENS, "<think>"])}
    described = {i: {"content": text, "special": text != "<think>"} for text, i in added.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": described}
    write(folder / "tokenizer_config.json", json.dumps(config))

    oracle = tiktoken.Encoding("", pat_str=KIMI_SPLIT, mergeable_ranks=ranks, special_tokens=added)
    special = {added[text] for text in CHATML_TOKENS}
    cases = []
    for text in [*texts, *random_texts(12, seed=1)]:
        ids = oracle.encode(text, allowed_special="all")
        decoded = oracle.decode([i for i in ids if i not in special])
        cases.append({"text": text, "ids": ids} | ({} if decoded == text else {"decoded": decoded}))
    write_cases(folder / "expected.json", {"texts": cases, "chats": []})


def write_words(path: Path) -> None:
    """The length in bytes of each word that each family's pre-tokenizer makes of one text."""
    text = " ".join([MIXED, *AWKWARD])
    cases = []
    for name, splits in SPLITS.items():
        steps = [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": False}
            for regex, behavior in splits
        ]
        sequence = {"type": "Sequence", "pretokenizers": steps}
        spec = json.loads(Tokenizer(BPE()).to_str()) | {"pre_tokenizer": sequence}
        words = Tokenizer.from_str(json.dumps(spec)).pre_tokenizer.pre_tokenize_str(text)
        lengths = [len(word.encode()) for word, _ in words]
        cases.append({"name": name, "pre_tokenizer": sequence, "lengths": lengths})
    write_cases(path, {"texts": [text], "families": cases})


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
    write_tiktoken(FIXTURES / "tiktoken")
    write_words(FIXTURES / "words.json")
    write_chats(FIXTURES)
    write_renderings(FIXTURES / "renderings.json", CHATS[1], TEMPLATES)
    write_renderings(FIXTURES / "tool_renderings.json", JSON_CHAT, TOOL_TEMPLATES)


if __name__ == "__main__":
    main()
