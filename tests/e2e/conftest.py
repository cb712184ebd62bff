import json
import shutil
import subprocess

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


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """An authority, its certificates for a server and two clients, and a stranger's own."""
    folder = tmp_path_factory.mktemp("pki")
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:false"
    for name, options in {
        "ca": "-addext keyUsage=keyCertSign",
        "stranger": "",
        "server": signed + " -addext subjectAltName=IP:127.0.0.1",
        "client": signed,
        "colleague": signed,
    }.items():
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
