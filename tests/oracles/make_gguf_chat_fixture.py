"""Writes tests/fixtures/gguf/chat: a model whose template has no BOS token, and whose tags the
converter types "normal". Beside it are the prompts that llama-server makes, the tokens at which it
stops, and the perplexity that `transformers` gives in windows that each start with the BOS token.

Usage: make_gguf_chat_fixture.py LLAMA_CPP_SOURCE LLAMA_SERVER
Needs torch, transformers, sentencepiece and gguf.
"""

import contextlib
import json
import math
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import make_gguf_fixtures as fixtures
import torch
import transformers
from make_text_fixtures import PROSE

FOLDER = fixtures.FOLDER / "chat"
WINDOW = 16
# The last four end nothing.
TAGS = [
    *("<end_of_turn>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>"),
    *("<turn|>", "<|return|>", "<|flush|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<|other|>", "<tb>", "<|fim_other|>", "<end>"),
]
TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ': ' + message.content + '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:' }}{% endif %}"
)

# From a route and a request to the reply.
Poster = Callable[[str, dict[str, Any]], Any]


@contextlib.contextmanager
def serve(program: str, *flags: str) -> Iterator[Poster]:
    port = "18431"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route: str, request: dict[str, Any]) -> Any:
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(request).encode()) as reply:
            return json.load(reply)

    command = [program, "-m", str(FOLDER / "model.gguf"), "-t", "1", "--host", "127.0.0.1"]
    command += ["--port", port, "--jinja", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            assert server.stderr and any("listening on" in line for line in server.stderr)
            yield post
        finally:
            server.kill()


def tokenize(post: Poster, text: str) -> Any:
    return post("tokenize", {"content": text, "add_special": True})["tokens"]


def chat_ids(post: Poster) -> Any:
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    return tokenize(post, post("apply-template", chat)["prompt"])


def stops_at(post: Poster, token: int) -> bool:
    request = {"prompt": "a", "n_predict": 2, "temperature": 0, "logit_bias": [[token, 100]]}
    return bool(post("completion", request)["stop_type"] == "eos")


def score_windows(folder: Path, encode: fixtures.Encoder) -> dict[str, Any]:
    text = PROSE[:250].strip() + "\n"
    bos, *ids = encode(text)
    step = WINDOW - 1
    rows = torch.tensor([[bos, *ids[i : i + step]] for i in range(0, len(ids) - step + 1, step)])
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    perplexity = math.exp(network(rows, labels=rows).loss.item())
    return {"text": text, "width": WINDOW, "count": len(rows), "perplexity": perplexity}


def write_model(scratch: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    fixtures.SENTENCEPIECE["tags"] = {"user_defined_symbols": TAGS, "vocab_size": 350 + len(TAGS)}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    model = fixtures.Model("llama", "tags", "F32", fixtures.DECODER | sizes)
    vocabulary, encode = fixtures.write_sentencepiece(scratch, "tags")
    # With no "added_tokens_decoder", the converter cannot know that the tags are special.
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    (scratch / "tokenizer_config.json").write_text(json.dumps(config))
    fixtures.write_original(scratch, model, vocabulary)
    FOLDER.mkdir(exist_ok=True)
    fixtures.convert(scratch, model, FOLDER / "model.gguf")
    return fixtures.score(scratch, vocabulary) | {"windows": score_windows(scratch, encode)}


def main() -> None:
    source, server = sys.argv[1:]
    sys.path.insert(0, source)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary) / "tiny"
        scratch.mkdir()
        expected = write_model(scratch)
    with serve(server) as post:
        expected["chat"] = chat_ids(post)
        expected["prompt"] = tokenize(post, "Hello")
        # The tags follow <unk>, <s> and </s>.
        expected["endings"] = [token for token in range(3 + len(TAGS)) if stops_at(post, token)]
    with serve(server, "--chat-template", "{{ bos_token }}" + TEMPLATE) as post:
        expected["chat_with_bos"] = chat_ids(post)
    (FOLDER / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
