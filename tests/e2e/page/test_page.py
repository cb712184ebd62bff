"""The page at /, in headless Chromium."""

import random
import re
import shutil

import pytest
from browser import ask, await_answer, save_settings, send
from harness import SMOL, Server, admin_pb, user
from playwright.sync_api import expect
from puppet import Puppet
from test_security import context, tls_flags

MARKUP = (
    "<script>alert(1)</script><img src=x onerror=alert(2)></div><a href='javascript:alert(3)'>a</a>"
    " &lt; [b](javascript:alert(4)) ![c](/c.png)"
)
PHONE = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    with Puppet(tmp_path_factory.mktemp("puppet")) as server:
        yield server


@pytest.fixture(scope="module")
def idle_page(puppet, visit):
    """For calling the page's modules."""
    with visit(puppet.url) as page:
        yield page


@pytest.fixture
def chatterbox(tmp_path):
    """Its reply to "Go" is far longer than a test waits for."""
    with Puppet(tmp_path, "--speculate", "off", context=1 << 16) as server:
        server.answers(user("Go"), "and on " * 9000)
        yield server


def last_reply(page):
    return page.get_by_role("article").last


def posted(page):
    return [call.post_data_json for call in page.calls if call.method == "POST"]


def come_back_to(page):
    """The page then asks the server at once, and not at its next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def figure(page, name):
    return page.locator(".figure").filter(has=page.get_by_text(name, exact=True))


def test_markup_stays_text(puppet, visit):
    script = f"<think>{MARKUP}</think>{MARKUP}\n```<b>\n{MARKUP}\n```\n- `{MARKUP}`"
    puppet.answers(user(MARKUP), script)
    with visit(puppet.url, permissions=["clipboard-read", "clipboard-write"]) as page:
        page.on("dialog", lambda dialog: page.faults.append(dialog.message))
        ask(page, MARKUP)
        for _ in ("streamed", "restored"):
            for part in (".prompt", ".reasoning div", ".text > p", "pre", "li code"):
                assert page.locator(f"#transcript {part}").text_content() == MARKUP
            assert page.locator("#transcript :is(script, img, a, .text b)").count() == 0
            page.reload()
        page.get_by_role("button", name="Copy the code").click()
        expect(page.get_by_role("status")).to_have_text("Copied.")
        assert page.evaluate("navigator.clipboard.readText()") == MARKUP
        ours = re.escape(puppet.url) + r"/(|metrics|v1/[a-z/]+|page/\w+\.\w+)"
        assert [call.url for call in page.calls if not re.fullmatch(ours, call.url)] == []


def test_the_policy_forbids_markup_other_origins_and_frames(puppet, visit):
    other_origin = puppet.url.replace("127.0.0.1", "other.test")
    with visit(puppet.url) as page:
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")
        # The probes answer any origin, so only the policy can make this fail.
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate("url => fetch(url, {mode: 'no-cors'})", f"{other_origin}/livez")
        page.goto(f"{puppet.url}/livez")
        page.set_content(f"<iframe src='{puppet.url}/'></iframe>")
        assert page.frames[1].title() != "bitsift"
        assert "frame-ancestors" in page.faults[-1]
        page.faults.clear()


RENDER = """async (texts) => {
  const { renderMarkdown } = await import("./page/markdown.js");
  return texts.map((text) => {
    const root = document.createElement("div");
    root.append(...renderMarkdown(text));
    for (const button of root.querySelectorAll("button")) button.remove();
    return root.innerHTML;
  });
}"""
CODE = (
    '<figure class="code"><figcaption><span>{}</span></figcaption>'
    '<pre dir="ltr" tabindex="0"><code>{}</code></pre></figure>'
)
MARKDOWN = {
    "a **b `c`** *d*\r\ne\r\n\r\nf": (
        "<p>a <strong>b <code>c</code></strong> <em>d</em>\ne</p><p>f</p>"
    ),
    "2*3*4, a * b * c, __init__ and **open": "<p>2*3*4, a * b * c, __init__ and **open</p>",
    "**a *b* c**, *d **e** f* and ***g***": (
        "<p><strong>a <em>b</em> c</strong>, <em>d <strong>e</strong> f</em> and "
        "<strong><em>g</em></strong></p>"
    ),
    "~~~md\n```\n# *a*\n~~~\nb": CODE.format("md", "```\n# *a*") + "<p>b</p>",
    "# a\n#b\n---\n> c": "<h3>a</h3><p>#b</p><hr><blockquote><p>c</p></blockquote>",
    "7. a\n   - b\n\n9) c": (
        '<ol><li value="7"><p>a</p><ul><li><p>b</p></li></ul></li><li value="9"><p>c</p></li></ol>'
    ),
    "````md\n```\n# *a*\n````\nb": CODE.format("md", "```\n# *a*") + "<p>b</p>",
    "- a\n  ```\n  if b:\n    c": "<ul><li><p>a</p>" + CODE.format("", "if b:\n  c") + "</li></ul>",
    "|a|b|\n|-|:-:|\n|c\\|d|e|": (
        "<table><tr><th>a</th><th>b</th></tr><tr><td>c|d</td><td>e</td></tr></table>"
    ),
}


def test_markdown(idle_page):
    assert idle_page.evaluate(RENDER, list(MARKDOWN)) == list(MARKDOWN.values())


def test_any_markdown_keeps_its_words_and_gives_only_known_elements(idle_page):
    known = (
        "p em strong code h3 h4 hr blockquote ol ul li table tr th td figure figcaption span pre"
    )
    pieces = [
        "\n",
        "\n",
        "\n\n",
        "\r",
        "\u2028",
        " ",
        "  ",
        "*",
        "**",
        "`",
        "```",
        "# ",
        "> ",
        "- ",
    ]
    pieces += ["~~~", "### ", "1. ", "---", "|", "\n|-|\n", "\\", "<U>", "</P>", "&", "A", "B", "Ж"]
    seeded = random.Random(1)
    texts = ["".join(seeded.choices(pieces, k=seeded.randrange(40))) for _ in range(2000)]
    # These would overflow the stack, or take quadratic time.
    texts += [piece * 50_000 + "A" for piece in ("> ", "- ", "*A ", "**A", "`", " ", "|-", "\n")]
    texts += [piece * 20_000 + "A" for piece in ("~", "**A *B ", "*A **B ", " ***A")]
    rendered = idle_page.evaluate(RENDER, texts)
    assert set(re.findall(r"<(\w+)", "".join(rendered))) == set(known.split())
    for text, html in zip(texts, rendered, strict=True):
        assert re.findall("[A-ZЖ]", html) == re.findall("[A-ZЖ]", text), text


def test_a_chat_by_keyboard_has_its_reasoning_history_and_settings(puppet, visit):
    system = {"role": "system", "content": "Be brief."}
    first = {"role": "user", "content": "One\nTwo"}
    puppet.answers({"messages": [system, first]}, "<think>Hmm</think>Grüße 🙂")
    with visit(puppet.url) as page:
        expect(page.get_by_text("--quantize int4+4")).to_be_visible()
        expect(page.get_by_role("radio")).to_have_count(0)
        save_settings(page, {"System prompt": "Be brief.", "Temperature": "0.5", "Seed": "7"})
        page.reload()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        page.keyboard.type("One")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("Two\n")
        expect(page.get_by_role("status")).to_have_text("puppet: Grüße 🙂")
        expect(page.get_by_text("Hmm")).to_be_hidden()
        page.get_by_text(re.compile(r"Reasoning, \d+ tokens")).press("Enter")
        expect(page.get_by_text("Hmm")).to_be_visible()

        # A turn that is refused stays out of the history.
        ask(page, "long " * 500)
        expect(last_reply(page)).to_contain_text(re.compile("Start a new chat.*prompt is too long"))
        ask(page, "Three")
        expect(last_reply(page)).to_contain_text("The model gave no answer.")
        reply = {"role": "assistant", "content": "Grüße 🙂", "reasoning_content": "Hmm"}
        request = posted(page)[-1]
        assert request["messages"] == [system, first, reply, *user("Three")["messages"]]
        assert (request["temperature"], request["seed"]) == (0.5, 7)
        assert not {"weight_bits", "max_tokens", "top_p"} & set(request)

        page.get_by_role("button", name="New chat").press("Enter")
        expect(page.get_by_role("textbox", name="Message")).to_be_focused()
        page.reload()
        expect(page.get_by_role("article")).to_have_count(0)


def test_4_and_8_bits_side_by_side(visit):
    question = user("Why is the sky blue?")
    flags = ["--quantize", "int4+4", "--context", 256, "--speculate", "off", "--threads", 2]
    with Server(SMOL, *flags) as server, visit(server.url) as page:
        texts, mebibytes = {}, {}
        for bits in (4, 8):
            before = server.metric("bitsift_weight_bytes_decoded_total")
            fields = question | {"weight_bits": bits, "max_tokens": 16}
            texts[bits] = server.post("chat/completions", fields)[1]["choices"][0]["message"]
            read = server.metric("bitsift_weight_bytes_decoded_total") - before
            mebibytes[bits] = read / 16 / 2**20
        assert texts[4] != texts[8] and mebibytes[4] < 0.7 * mebibytes[8]

        save_settings(page, {"Max tokens": "16"})
        page.get_by_role("button", name="Why is the sky blue?").click()
        await_answer(page)
        cards = {bits: page.get_by_role("article", name=f"{bits} bits") for bits in (4, 8)}
        for bits, card in cards.items():
            expect(card.locator(".text")).to_have_text(texts[bits]["content"], use_inner_text=True)
            expect(card).to_contain_text("Cut off at the limit of tokens.")
            expect(card.locator(".speed dd")).to_have_text(re.compile(r"^[\d.,]+ tok/s$"))
            shown = card.locator(".bytes dd").text_content().removesuffix(" MiB")
            assert float(shown) == pytest.approx(mebibytes[bits], rel=0.02)
        assert cards[4].bounding_box()["y"] == cards[8].bounding_box()["y"]
        expect(page.locator(".verdict")).to_contain_text(re.compile(r"4 bits read [56]\d% of"))
        expect(figure(page, "Read per token")).to_contain_text(re.compile(r"token\s+[\d.]+ MiB"))

        cards[4].get_by_role("radio").check()
        save_settings(page, {"Max tokens": "1", "Temperature": "1"})
        ask(page, "And at night?")
        narrow, wide = posted(page)[-2:]
        assert narrow["messages"][1] == texts[4]
        assert "seed" in narrow and narrow | {"weight_bits": 8} == wide

        page.get_by_role("radio", name="4 bits").check()
        page.get_by_role("button", name="Try again").click()
        await_answer(page)
        assert page.get_by_role("article").count() == 3
        assert posted(page)[-1]["weight_bits"] == 4
        assert posted(page)[-1]["messages"] == narrow["messages"]


def test_a_comparison_says_if_speculation_skews_it(idle_page):
    def describe(guessed):
        replies = [
            {"bits": bits, "text": "", "bytesPerToken": bits, "speed": 1 / bits}
            | {"usage": {"completion_tokens": 100, "accepted_draft_tokens": count}}
            for bits, count in ((4, guessed), (8, 10))
        ]
        call = "async turn => (await import('./page/turn_view.js')).describeTurn(turn)"
        return idle_page.evaluate(call, {"replies": replies})

    assert describe(12).endswith("ran 2.00 times as fast, and gave the same text.")
    assert describe(70).endswith("speculation gave 70% and 10% of their tokens.")


def test_stopping_cancels_the_request_and_a_lost_server_keeps_the_text(chatterbox, visit):
    with visit(chatterbox.url) as page:
        send(page, "Go")
        expect(last_reply(page)).to_contain_text("and on")
        page.keyboard.press("Escape")
        expect(last_reply(page)).to_contain_text("Stopped.")
        chatterbox.await_line("code=CANCELLED")

        page.get_by_role("button", name="Try again").click()
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        expect(last_reply(page)).to_contain_text("and on")
        chatterbox.process.kill()
        chatterbox.wait()
        come_back_to(page)
        expect(last_reply(page)).to_contain_text(re.compile("and on.*connection was lost", re.S))
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
        expect(page.get_by_role("button", name="Send")).to_be_disabled()


def test_the_figures_follow_other_clients(roomy, visit):
    with (
        Server(roomy, "--max-batch", 2, "--threads", 1, "--kv-cache-mb", 64) as server,
        visit(server.url) as page,
    ):
        endless = {"prompt": "a", "ignore_eos": True}
        others = [server.stream(**endless)]
        next(others[0])
        save_settings(page, {"Max tokens": "4"})
        ask(page, "a")
        expect(last_reply(page)).to_contain_text("ran beside other requests")
        expect(last_reply(page).locator(".bytes dd")).to_have_text("–")

        others += [server.stream(**endless) for _ in range(4)]
        expect(figure(page, "Queue")).to_contain_text(re.compile(r"3 waiting\s+2 running"))
        expect(figure(page, "Speed")).to_contain_text(re.compile(r"Speed\s+[1-9][\d,.]* tok/s"))
        expect(figure(page, "KV cache")).to_contain_text(re.compile(r"[1-9][\d.]*% full"))
        for other in others:
            other.cancel()


def test_models_come_and_go_and_one_without_a_template_continues_text(tiny, tmp_path, visit):
    name = '<i>"base\\'
    base = shutil.copytree(tiny, tmp_path / "base")
    (base / "tokenizer_config.json").write_text("{}")
    with Puppet(tmp_path) as server, visit(server.url) as page:
        picker = page.get_by_role("combobox", name="Model")
        expect(picker).to_have_value("puppet")
        server.admin.LoadModel(admin_pb.LoadModelRequest(path="base", name=name))
        come_back_to(page)
        expect(picker.get_by_role("option")).to_have_text([name, "puppet"])
        expect(picker).to_have_value("puppet")
        picker.select_option(name)
        expect(page.get_by_text("no chat template")).to_be_visible()
        ask(page, "a b")
        whole = server.post("completions", {"model": name, "prompt": "a b", "max_tokens": 256})[1]
        assert last_reply(page).locator(".text").text_content() == whole["choices"][0]["text"]
        expect(last_reply(page).locator(".bytes dd")).to_contain_text("KiB")

        for model in (name, "puppet"):
            server.admin.UnloadModel(admin_pb.UnloadModelRequest(name=model))
        come_back_to(page)
        expect(page.get_by_role("alert")).to_contain_text("No model is loaded")
        expect(page.get_by_role("button", name="Send")).to_be_disabled()


def test_a_key_over_tls_by_an_allowed_name(tiny, pki, visit):
    with Server(tiny, "--api-key", "secret", "--allow-host", "llm.test", *tls_flags(pki)) as server:
        url = server.url.replace("127.0.0.1", "llm.test")
        with visit(url, ignore_https_errors=True) as page:
            expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
            page.get_by_role("button", name="Enter a key").click()
            page.keyboard.type("wrong\n")
            expect(page.get_by_role("alert")).to_contain_text("does not accept this API key")
            save_settings(page, {"API key": "\ufeffsecret ", "Max tokens": "3"})
            expect(page.get_by_role("alert")).to_be_hidden()
            page.reload()
            ask(page, "a")
            expect(last_reply(page).locator(".bytes dd")).to_contain_text("KiB")
            assert "secret" not in page.evaluate("JSON.stringify(localStorage)")
        assert server.get("/", {"Host": "other.test"}, context(pki))[0] == 403


def test_a_refused_origin_is_told_the_flag(tiny, visit):
    flags = ["--allow-host", "*", "--allow-origin", "http://elsewhere.test"]
    with Server(tiny, *flags) as server:
        origin = server.url.replace("127.0.0.1", "box.test")
        with visit(origin) as page:
            ask(page, "a")
            expect(last_reply(page)).to_contain_text(f"--allow-origin {origin}")


def test_behind_a_gateway_with_a_prefix_and_no_metrics(puppet, visit):
    puppet.answers(user("Hi"), "Hello")
    prefix = f"{puppet.url}/team/llm/"

    def forward(route):
        url = route.request.url
        if not url.startswith(prefix) or url.endswith("/metrics"):
            return route.fulfill(status=404)
        route.continue_(url=f"{puppet.url}/{url.removeprefix(prefix)}")

    with visit(prefix, lambda page: page.route("**", forward)) as page:
        ask(page, "Hi")
        expect(last_reply(page).locator(".text")).to_have_text("Hello")
        expect(page.get_by_text("which does not answer")).to_be_visible()
        assert page.locator("h1 img").evaluate("image => image.naturalWidth") > 0


def test_nothing_is_wider_than_a_phone_and_the_dark_is_dark(puppet, visit):
    word = "w" * 150
    puppet.answers(user(word), f"{word}\n```\n{word}\n```\n|{word}|\n|-|")
    with visit(puppet.url, color_scheme="dark", **PHONE) as page:
        ask(page, word)
        expect(page.get_by_role("table")).to_be_visible()
        for selector in ("html", "#figures", "#scroller", "#composer", ".body"):
            assert page.locator(selector).evaluate("node => node.scrollWidth") <= 320, selector
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", background))) < 40
        # A control with no name has nothing after its role.
        page.get_by_role("button", name="Settings").click()
        tree = page.locator("body").aria_snapshot()
        assert not re.search(r'- (button|textbox|combobox|spinbutton|radio)(?! ")', tree), tree


def test_routes(puppet, tiny, pki):
    head = puppet.http("HEAD", "/?from=bookmark")
    assert (head.status, head.text) == (200, "")
    assert head.getheader("Content-Type") == "text/html; charset=utf-8"
    assert puppet.http("POST", "/").status == 405
    for path in ("/page/", "/page/index.html", "/page/../page/main.js", "/page/page.cc", "//"):
        assert puppet.get(path)[0] == 404, path
    with Server(tiny, *tls_flags(pki), "--tls-client-ca", pki / "ca.crt") as server:
        assert server.get("/", tls=context(pki))[0] == 403
        assert server.get("/", tls=context(pki, "client"))[0] == 200
