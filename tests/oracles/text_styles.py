"""Seeded tokenizers in the styles of the model families, and text that is hard on them."""

import json
import random
from collections.abc import Callable, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_SPLIT = LLAMA3_SPLIT.replace(r"\p{N}{1,3}", r"\p{N}")
TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_SPLIT = QWEN2_SPLIT.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
KIMI_SPLIT = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK3_SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
# The families' own pre-tokenizers, by their `tokenizer.ggml.pre`: patterns and their behaviours.
SPLITS = {
    "qwen35": [(QWEN35_SPLIT, "Isolated")],
    "tekken": [(TEKKEN_SPLIT, "Isolated")],
    "kimi-k2": [(KIMI_SPLIT, "Isolated")],
    "deepseek-v3": [(split, "Isolated") for split in DEEPSEEK3_SPLITS],
    "laguna": [(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext"), (QWEN2_SPLIT, "Isolated")],
    **{name: [(O200K_SPLIT, "Isolated")] for name in ("gpt-4o", "llama4", "minimax-m2")},
    **{name: [(LLAMA3_SPLIT, "Isolated")] for name in ("dbrx", "glm4", "lfm2")},
}
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SPACE = "\u2581"

AWKWARD = [
    "",
    " ",
    "Hello, world!",
    "  two spaces,   three,\ttab, and trailing  ",
    "lines\n\n\nand\r\nreturns\r \n \n  x",
    "I'm sure they'LL say it's 'TIS, we'Ve, don\u2019t, '\u017f",
    "1 12 123 1234 12345678 3.14 \u0663\u0664\u0665 \u00bd \u2167 \u00b2",
    "caf\u00e9 cafe\u0301 \u212b a\u0323\u0307 a\u0307\u0323 \u0301 \u0958 \ufb01 \ufdfa",
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d\uff0c\u4e16\u754c \u3053\u3093\u306b\u3061",
    "\ud55c\uae00 \u1112\u1161\u11ab \uac00\u11a7 \u0645\u0631\u062d\u0628\u0627 \u0928\u094d",
    "\U0001f600 \U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1eb\U0001f1f7 \u2764\ufe0f",
    "\x00\x01\x0b\x0c\x1c\x1f\x7f \x85 \xa0\xad \u1680\u180e \u2003\u200b\u2028\u2029\u3000x",
    "\ufeffmark \ufffd \uffff \ue000 \U0010ffff",
    "newer than Unicode 14: a\U00031350b 1\U00011f502 \U0001fae8! \u1c89x",
    "a\u0345\u1df6\u0334 \U00011935\U00011930 \u32ff  \U00011de0's \u1c89word \u24b6word",
    f"{SPACE}spelled{SPACE}{SPACE} <0x41> \u0120the \u010a",
    "<|im_start|>user\n<|im_end|><|endoftext|> <|im_end <|<|eot_id|>|> <|begin_of_text|>",
    "<s>a</s> <s> b<unk>c </s></s>",
    "a  <left>  b  <right>  c word swords word. <think>x</think>",
    "def f(x):\n    return {'a': [x ** 2]}  # ok?!\n\n\n",
    "a" * 70 + " " * 70 + "ab" * 35 + "!" * 70,
]


def random_texts(count: int, seed: int) -> list[str]:
    """Splices of the awkward texts, with characters from anywhere in Unicode between them."""
    rng = random.Random(seed)

    def piece() -> str:
        if rng.random() < 0.2:
            code = rng.randrange(rng.choice([0x800, 0x10000, 0x20000, 0x110000]))
            return "" if 0xD800 <= code < 0xE000 else chr(code)
        text = rng.choice(AWKWARD)
        start = rng.randint(0, len(text))
        return text[start : start + rng.randint(1, 16)]

    return ["".join(piece() for _ in range(rng.randint(1, 12))) for _ in range(count)]


def train_byte_level(
    corpus: Sequence[str], size: int, split: str | None, special: Sequence[str] = ()
) -> Tokenizer:
    tokenizer = Tokenizer(BPE())
    byte_level = pre.ByteLevel(add_prefix_space=False, use_regex=split is None)
    tokenizer.pre_tokenizer = (
        pre.Sequence([pre.Split(Regex(split), "isolated"), byte_level]) if split else byte_level
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(
        vocab_size=size,
        initial_alphabet=pre.ByteLevel.alphabet(),
        special_tokens=list(special),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def start_with(tokenizer: Tokenizer, token: str) -> processors.TemplateProcessing:
    return processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


def llama3(corpus: Sequence[str], size: int) -> Tokenizer:
    spec = json.loads(train_byte_level(corpus, size, LLAMA3_SPLIT).to_str())
    # Words that no merge leads to are found only because merges are ignored.
    spec["model"]["ignore_merges"] = True
    del spec["model"]["merges"][-size // 10 :]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_special_tokens(
        ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    )
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), start_with(tokenizer, "<|begin_of_text|>")]
    )
    return tokenizer


def qwen2(corpus: Sequence[str], size: int) -> Tokenizer:
    tokenizer = train_byte_level(corpus, size, QWEN2_SPLIT)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(CHATML_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return tokenizer


def llama2(corpus: Sequence[str], size: int) -> Tokenizer:
    special = ["<unk>", "<s>", "</s>"]
    tokenizer = Tokenizer(BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre.Metaspace()
    # The trainer takes the byte tokens only as special ones, which they must not stay.
    reserved = special + [f"<0x{byte:02X}>" for byte in range(256)]
    ascii_only = [text.encode("ascii", "ignore").decode() + " caf\u00e9" for text in corpus]
    trainer = BpeTrainer(vocab_size=size, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator(ascii_only, trainer)
    spec = json.loads(tokenizer.to_str())
    del spec["added_tokens"][len(special) :]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = start_with(tokenizer, "<s>")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def llama2_legacy(corpus: Sequence[str], size: int) -> Tokenizer:
    tokenizer = llama2(corpus, size)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    )
    return tokenizer


def gemma(corpus: Sequence[str], size: int) -> Tokenizer:
    """No space is put before a text, and runs of white space are added tokens."""
    tokenizer = llama2(corpus, size)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"])
    runs = [unit * count for unit in ("\n", "\t", SPACE) for count in (2, 3)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["\n", "<b>", *runs]])
    tokenizer.post_processor = start_with(tokenizer, "<bos>")
    return tokenizer


def gemma4(corpus: Sequence[str], size: int) -> Tokenizer:
    """Runs of white space are left to the merges, and the file adds no BOS token."""
    tokenizer = llama2(corpus, size)
    older = gemma(corpus, size)
    tokenizer.normalizer = older.normalizer
    tokenizer.pre_tokenizer = older.pre_tokenizer
    tokenizer.decoder = older.decoder
    tokenizer.add_special_tokens(["<bos>", "<eos>", "<|turn>", "<turn|>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A")
    return tokenizer


def phi3(corpus: Sequence[str], size: int) -> Tokenizer:
    """Its turn markers swallow the white space after them."""
    tokenizer = llama2_legacy(corpus, size)
    markers = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens(
        ["<|endoftext|>", *(AddedToken(text, rstrip=True, normalized=False) for text in markers)]
    )
    return tokenizer


def tekken(corpus: Sequence[str], size: int) -> Tokenizer:
    """Mistral's since Nemo. It parts words where their case changes."""
    control = ["<s>", "</s>", "[INST]", "[/INST]", "[TOOLS]", "[CALL]", "[RESULT]"]
    tokenizer = train_byte_level(corpus, size, TEKKEN_SPLIT, control)
    tokenizer.post_processor = start_with(tokenizer, "<s>")
    return tokenizer


def neox(corpus: Sequence[str], size: int) -> Tokenizer:
    """GPT-2's, which GPT-Neo shares, with NFC and added tokens for runs of spaces."""
    tokenizer = train_byte_level(corpus, size, None, ["<|endoftext|>", "<|padding|>"])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([" " * count for count in range(24, 1, -1)])
    tokenizer.post_processor = processors.ByteLevel()
    return tokenizer


def odd_options(corpus: Sequence[str], size: int) -> Tokenizer:
    """No family's style: it has the options that the others leave unused."""
    tokenizer = Tokenizer(BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Replace(Regex(" {3,}"), "  ")]
    )
    tokenizer.pre_tokenizer = pre.Sequence(
        [
            pre.Split("\r", "removed"),
            pre.Metaspace(),
            pre.Digits(individual_digits=False),
            pre.Split(Regex(r"[!?]"), "contiguous"),
            pre.Split(",", "merged_with_previous"),
            pre.Split(Regex(r"[^<]+"), "merged_with_next", invert=True),
        ]
    )
    tokenizer.decoder = decoders.Metaspace()
    trainer = BpeTrainer(vocab_size=size, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("word", single_word=True),
        ]
    )
    return tokenizer


STYLES: dict[str, Callable[[Sequence[str], int], Tokenizer]] = {
    style.__name__: style
    for style in (
        *(llama3, qwen2, llama2, llama2_legacy, gemma, gemma4),
        *(phi3, tekken, neox, odd_options),
    )
}
