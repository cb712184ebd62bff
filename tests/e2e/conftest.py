import json
import shutil

import pytest

pytest.register_assert_rewrite("harness")

from harness import FIXTURES, SMOL, Server  # noqa: E402


@pytest.fixture(scope="module")
def smol():
    """A server of a real instruct model."""
    with Server(SMOL, "--quantize", "int8", "--context", 512) as server:
        yield server


@pytest.fixture
def tiny(tmp_path):
    """A folder with a seeded model and a tokenizer, which the test may damage."""
    folder = tmp_path / "tiny"
    shutil.copytree(FIXTURES / "models/llama", folder)
    shutil.copytree(FIXTURES / "text/tiny", folder, dirs_exist_ok=True)
    return folder


@pytest.fixture
def roomy(tiny):
    """The same, with a context for replies that take a while."""
    config = json.loads((tiny / "config.json").read_text())
    (tiny / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 16}))
    return tiny
