"""Compares token ids with `tokenizers` and `transformers`, on more than the fixtures can hold.

It writes large fixtures to a temporary folder, and runs the test that reads the small ones on them.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download
from text_cases import write, write_chats, write_config, write_expected
from text_styles import AWKWARD, QWEN2_SPLIT, STYLES, random_texts, train_byte_level

MODELS = [
    "EleutherAI/gpt-neo-125m",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai-community/gpt2",
]


def every_character() -> list[str]:
    """Each character of the planes in use, where its class and its normal form change the ids."""
    codes = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]
    probes = [
        f"  {c}'s {c}word a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)}\n"
        for c in map(chr, codes)
    ]
    return ["".join(probes[i : i + 256]) for i in range(0, len(probes), 256)]


def write_tokenizers(root: Path, text: str, more_texts: Sequence[str]) -> None:
    for model in MODELS:
        folder = root / Path(model).name
        folder.mkdir(parents=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(model, name), folder / name)
    corpus = [*text.splitlines(keepends=True)[:1500], *AWKWARD]
    for name, train in STYLES.items():
        write(root / name / "tokenizer.json", train(corpus, 8000).to_str())
    for folder in root.iterdir():
        print(f"asking tokenizers about {folder.name}", file=sys.stderr)
        write_expected(folder, [text, *more_texts])


def write_template(root: Path, template: Path) -> None:
    """Pairs a template with a tokenizer that has the control tokens which it spells."""
    folder = root / re.sub(r"\W", "_", f"{template.parent.name}_{template.stem}")
    control = sorted(set(re.findall(r"<\|\w+\|>", template.read_text(encoding="utf-8"))))
    tokenizer = train_byte_level(AWKWARD, 500, QWEN2_SPLIT, ["<s>", "</s>", *control])
    write(folder / "tokenizer.json", tokenizer.to_str())
    write_config(folder, "<s>", "</s>")
    shutil.copy(template, folder / "chat_template.jinja")
    write_expected(folder, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path, help="the text_test program")
    parser.add_argument("--text", type=Path, help="a long text, such as WikiText-2")
    parser.add_argument("--every-character", action="store_true", help="add all of Unicode to it")
    parser.add_argument(
        "--templates", type=Path, nargs="+", default=[], help=".jinja files, or folders of them"
    )
    args = parser.parse_args()
    if not args.text and not args.templates:
        parser.error("expected --text or --templates")

    with tempfile.TemporaryDirectory() as fixtures:
        root = Path(fixtures) / "text"
        if args.text:
            texts = [*AWKWARD, *random_texts(5000, seed=2)]
            texts += every_character() if args.every_character else []
            write_tokenizers(root, args.text.read_text(encoding="utf-8"), texts)
        for path in args.templates:
            for template in sorted(path.glob("*.jinja")) if path.is_dir() else [path]:
                write_template(root, template)
        write_chats(root)
        command = [args.test, "--gtest_filter=Folders/*"]
        result = subprocess.run(command, env=os.environ | {"BITSIFT_FIXTURES": fixtures})
    sys.exit(result.returncode)


if __name__ == "__main__":
    main()
