"""What a web page can do to a server on its reader's machine, in Chromium and by hand."""

import contextlib
import http.server
import json
import os
import queue
import signal
import subprocess
import threading

import grpc
import pytest
from harness import TIMEOUT, Server, bearer, eventually, failure, pb, services
from test_deployment import packaged_program
from test_security import context, tls_flags

ASK = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
PAGE = """<script type="module">
const api = new URLSearchParams(location.search).get("api") + "/v1/completions";
const ask = {method: "POST", body: JSON.stringify(%s)};
const report = {};
// This needs no preflight, so only the server can stop it.
await fetch(api, {...ask, mode: "no-cors"});
try {
  const headers = {"Content-Type": "application/json", "Authorization": "Bearer a", "X-Sdk": "1"};
  const response = await fetch(api, {...ask, headers});
  report.id = response.headers.get("X-Request-Id");
  report.events = "";
  const texts = response.body.pipeThrough(new TextDecoderStream());
  for await (const text of texts) report.events += text;
} catch (error) {
  report.error = error.name;
}
await fetch("/", {method: "POST", body: JSON.stringify(report)});
</script>"""


class Site(http.server.ThreadingHTTPServer):
    """Serves the page from another origin of loopback, and takes its report."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write((PAGE % json.dumps(ASK | {"stream": True})).encode())

        def do_POST(self):
            self.server.reports.put(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(204)
            self.end_headers()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.reports = queue.Queue()


@pytest.fixture
def site():
    with Site() as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture
def chromium(tmp_path):
    """The start of its command. It can reach only loopback, to which rebound.test leads too."""
    name = "chromium-headless-shell"
    rules = "MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    return [
        *packaged_program(name, name, folder_pattern="usr/lib/chromium"),
        *("--no-sandbox", "--disable-gpu", "--no-proxy-server", "--disable-dev-shm-usage"),
        f"--host-resolver-rules={rules}",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]


def visit(chromium, site, server):
    """What the page reports."""
    command = [*chromium, f"{site.origin}/?api={server.url}"]
    with subprocess.Popen(command, start_new_session=True) as browser:
        try:
            eventually(lambda: not site.reports.empty() or browser.poll() is not None)
            return site.reports.get_nowait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGKILL)


def test_a_page_cannot_start_a_generation_by_default(tiny, chromium, site):
    with Server(tiny) as server:
        assert visit(chromium, site, server) == {"error": "TypeError"}
        eventually(lambda: server.log.count("reason=origin_not_allowed") == 2)
        assert server.metric("bitsift_prompt_tokens_total") == 0


@pytest.mark.parametrize("keys", [[], ["--api-key", "a"]])
def test_an_allowed_page_streams_a_generation(tiny, chromium, site, keys):
    with Server(tiny, "--allow-origin", site.origin, *keys) as server:
        report = visit(chromium, site, server)
        *events, last = (
            one.removeprefix("data: ") for one in report["events"].strip().split("\n\n")
        )
        text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
        whole = server.post("completions", ASK, headers=bearer("a"))[1]
        assert (text, last) == (whole["choices"][0]["text"], "[DONE]")
        server.await_line(f"id={report['id']} ")


@pytest.mark.parametrize(
    ("flags", "seen"), [([], "host_not_allowed"), (["--allow-host", "rebound.test"], "owned_by")]
)
def test_a_name_that_is_rebound_to_loopback_reads_nothing(tiny, chromium, flags, seen):
    with Server(tiny, *flags) as server:
        url = server.url.replace("127.0.0.1", "rebound.test") + "/v1/models"
        page = subprocess.run([*chromium, "--dump-dom", url], capture_output=True, timeout=TIMEOUT)
        assert seen in page.stdout.decode()


def test_a_foreign_host_gets_only_the_probes(tiny):
    foreign = {"Host": "evil.example"}
    with Server(tiny, "--allow-host", "a.example", "--allow-host", "b.example") as server:
        assert server.post("completions", ASK, headers=foreign)[0] == 403
        paths = "/v1/models", "/metrics", "/livez", "/readyz"
        assert [server.get(path, foreign)[0] for path in paths] == [403, 403, 200, 200]
        for host in ("a.example:443", "b.example", "localhost:1"):
            assert server.get("/metrics", {"Host": host})[0] == 200
    # A page has no key, and a server on another address has names that it cannot know.
    for flags in (["--api-key", "a"], ["--http", "0.0.0.0:0"]):
        with Server(tiny, *flags) as server:
            server.url = server.url.replace("0.0.0.0", "127.0.0.1")
            assert server.get("/metrics", [*foreign.items(), *bearer("a")])[0] == 200
            rebound = foreign | {"Origin": "http://evil.example"}
            assert server.post("completions", ASK, headers=rebound)[0] in (401, 403)


def test_an_allowed_page_can_read_errors_too(tiny):
    origin = {"Origin": "https://app.example"}
    with Server(tiny, "--allow-origin", "HTTPS://app.example:443/") as server:
        for path, more, status in [
            ("/v1/completions", {}, 400),
            ("/v1/completions", {"Content-Length": "99999999999"}, 413),
            ("/v1/other", {}, 404),
        ]:
            response = server.http("POST", path, headers=origin | more)
            assert response.status == status
            assert response.headers["Access-Control-Allow-Origin"] == origin["Origin"]
        response = server.http("OPTIONS", "/v1/models", headers={"Origin": "https://evil.example"})
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)


def test_every_page_may_be_allowed_but_not_its_credentials(tiny):
    with Server(tiny, env={"BITSIFT_ALLOW_ORIGIN": "*"}) as server:
        assert "any web page" in server.log
        response = server.http("GET", "/v1/models", headers={"Origin": "null"})
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, "null")
        assert "Access-Control-Allow-Credentials" not in response.headers


def test_tls_lets_no_page_in_by_either_port(tiny, pki):
    origin = [("origin", "https://evil.example")]
    credentials = grpc.ssl_channel_credentials((pki / "ca.crt").read_bytes())
    with Server(tiny, *tls_flags(pki)) as server:
        assert server.post("completions", ASK, headers=origin, tls=context(pki))[0] == 403
        with grpc.secure_channel(
            server.address, credentials, [("grpc.enable_http_proxy", 0)]
        ) as line:
            call = services.InferenceStub(line).ListModels
            assert failure(call, pb.ListModelsRequest(), metadata=origin)[0] == "PERMISSION_DENIED"
