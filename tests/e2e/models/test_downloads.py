"""The program against a hub on loopback. tests/server/checkpoint has a test for each fault."""

import hashlib
import itertools
import json
import os
import shutil
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import PROGRAM, TIMEOUT, Server, error, eventually, run

FIRST, SECOND = "a" * 40, "b" * 40
SHARD = "model-00002-of-00002.safetensors"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers):
        self.send_response(status)
        for name, value in ({"X-Repo-Commit": self.server.commit} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_HEAD(self):
        hub = self.server
        name = self.path.split("/", 5)[-1]
        if name not in hub.files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if name in hub.refused:
            return self.reply(429, {"Retry-After": 60})
        body = hub.files[name]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        etag = hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()
        headers = {"ETag": f'"{etag}"', "Content-Length": len(body) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        self.reply(206 if start else 200, headers)
        if self.command == "HEAD":
            return
        hub.downloads.append((name, start))
        if name == hub.stalls_once:
            hub.stalls_once = None
            self.wfile.write(body[:1000])
            self.rfile.read()
        else:
            self.wfile.write(body[start:])

    do_GET = do_HEAD


@contextmanager
def serve_hub(folder, home, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        if tls:
            hub.socket = tls.wrap_socket(hub.socket, server_side=True)
        hub.commit, hub.refused, hub.stalls_once, hub.downloads = FIRST, set(), None, []
        hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        hub.cache = home / "models--owner--model"
        hub.env = {
            "HF_ENDPOINT": f"{'https' if tls else 'http'}://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(home),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(tiny, tmp_path):
    with serve_hub(tiny, tmp_path / "hub") as hub:
        yield hub


def start_bench(hub):
    command = [PROGRAM, "bench", "owner/model", "--prompt-tokens", "2", "--new-tokens", "2"]
    return subprocess.Popen(command, env=os.environ | hub.env, stdout=subprocess.DEVNULL)


def test_serves_and_logs_the_older_commit_until_the_newer_is_whole(hub):
    with Server("owner/model", env=hub.env) as server:
        server.await_line(f"Commit +owner/model@{FIRST}")

    hub.commit, hub.refused = SECOND, {"tokenizer.json"}
    with Server("owner/model", "--log-format", "json", env=hub.env) as server:
        server.await_line(f"owner/model@{FIRST}")
        assert json.loads(server.await_line(".*HTTP 429.*")[0])["level"] == "warning"
    with Server("owner/model", env=hub.env | {"HF_HUB_OFFLINE": "1"}) as server:
        server.await_line(f"Commit +owner/model@{FIRST}")
        assert len(server.generate(prompt="a", max_tokens=2, ignore_eos=True).token_ids) == 2

    hub.refused = set()
    with Server("owner/model", env=hub.env) as server:
        server.await_line(f"Commit +owner/model@{SECOND}")
    assert (hub.cache / "refs/main").read_text() == SECOND


def test_a_commit_that_cannot_run_leaves_the_older_one(hub):
    before = run("inspect", "owner/model", "--memory", "1GiB", env=hub.env)
    hub.commit = SECOND
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    after = run("inspect", "owner/model", "--memory", "1GiB", env=hub.env)
    assert (after.returncode, after.stdout) == (0, before.stdout)
    assert "mamba" in after.stderr
    assert f"owner/model@{FIRST}" in after.stderr


def with_fields(text, **fields):
    return json.dumps(json.loads(text) | fields).encode()


BAD_EDITS = {
    "tokenizer.json": lambda text: with_fields(text, model={"type": "WordPiece"}),
    "generation_config.json": lambda _: b'{"temperature": 0.7,}',
    "config.json": lambda text: with_fields(text, num_hidden_layers=9),
    "chat_template.jinja": lambda _: b"{% for message in messages %}",
}


@pytest.mark.parametrize("name", BAD_EDITS)
def test_a_commit_that_cannot_serve_leaves_the_older_one_whoever_moves_the_ref(hub, name):
    def assert_serves(commit, *flags, offline="0"):
        with Server("owner/model", *flags, env=hub.env | {"HF_HUB_OFFLINE": offline}) as server:
            server.await_line(f"Commit +owner/model@{commit}")

    assert_serves(FIRST)
    hub.commit = SECOND
    hub.files[name] = BAD_EDITS[name](hub.files.get(name))
    assert_serves(FIRST)
    assert run("inspect", "owner/model", env=hub.env).returncode == 0
    assert (hub.cache / "refs/main").read_text() == FIRST
    (hub.cache / "refs/main").write_text(SECOND)
    assert_serves(FIRST, offline="1")
    if name == "chat_template.jinja":
        template = hub.cache / "mine.jinja"
        template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
        assert_serves(SECOND, "--chat-template", str(template))


def test_waiting_processes_resume_the_download_of_one_that_is_killed(hub):
    hub.stalls_once = SHARD
    with start_bench(hub) as first:
        eventually(lambda: (SHARD, 0) in hub.downloads)
        (partial,) = hub.cache.glob("blobs/*.incomplete")
        eventually(lambda: partial.stat().st_size == 1000)
        others = [start_bench(hub) for _ in range(3)]
        first.kill()
    assert [process.wait(TIMEOUT) for process in others] == [0, 0, 0]
    assert hub.downloads[-2:] == [(SHARD, 0), (SHARD, 1000)]
    assert len(set(hub.downloads)) == len(hub.downloads)


def test_trusts_the_certificates_that_python_would(tiny, tmp_path, pki):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "server.crt", pki / "server.key")
    names = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
    with serve_hub(tiny, tmp_path / "hub", tls) as hub:
        env = hub.env | dict.fromkeys(names, "")
        refusal = error("inspect", "owner/model", env=env)
        assert "certificate" in refusal
        assert "trying again" not in refusal
        folder = tmp_path / "certificates"
        folder.mkdir()
        shutil.copy(pki / "ca.crt", folder)
        subprocess.run(["openssl", "rehash", folder], check=True)
        for name, trusted in itertools.product(names, [pki / "ca.crt", folder]):
            result = run("inspect", "owner/model", env=env | {name: str(trusted)})
            assert (result.returncode, "Warning" in result.stderr) == (0, False), result.stderr
