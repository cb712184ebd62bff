"""`quantize`, `eval` and `loadtest` read the same files of records."""

import json

import pytest
from harness import Server, error, pb, report, run
from test_loadtest import Mock

QUESTIONS = ["Why does the marée turn twice a day?", 'Name three "birds".', "How deep is it?"]
CPU = ("--device", "cpu")


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def turns(question, reply="Who knows?"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def share_gpt(question):
    talk = [{"from": "human", "value": question}, {"from": "gpt", "value": "Who knows?"}]
    return {"id": "a1", "conversations": talk}


TEXTS = [
    lines(QUESTIONS),
    lines({"source": "notes", "text": text} for text in QUESTIONS),
    json.dumps([{"prompt": text} for text in QUESTIONS], indent=1),
    json.dumps({"data": [{"instruction": text, "input": ""} for text in QUESTIONS]}),
]
CHATS = [
    lines({"messages": turns(text)} for text in QUESTIONS),
    lines(
        {"prompt": text, "messages": turns([{"type": "text", "text": text}])} for text in QUESTIONS
    ),
    lines(map(turns, QUESTIONS)),
    json.dumps(list(map(share_gpt, QUESTIONS)), indent=2),
]


@pytest.fixture
def save(tmp_path):
    def write(contents):
        path = tmp_path / f"file-{len(list(tmp_path.iterdir()))}"
        path.write_text(contents, encoding="utf-8")
        return path

    return write


def test_loadtest_sends_the_questions_of_every_shape(save):
    expected = [pb.Chat(messages=turns(text)[:1]) for text in QUESTIONS]
    with Mock() as mock:
        for contents in ["\n".join(QUESTIONS), *TEXTS, *CHATS]:
            mock.requests.clear()
            report(*mock.flags, "--prompts", save(contents))
            assert [request.chat for request in mock.requests] == expected, contents
        report(*mock.flags, "--prompts", save(CHATS[1]), "--raw")
        assert [request.prompt for request in mock.requests[3:]] == QUESTIONS


def test_loadtest_sends_tools_and_calls(save):
    call = {"id": "1", "name": "add", "arguments": '{"a":1}'}
    tool = {"name": "add", "description": "Sums", "parameters": "{}", "strict": True}
    result = {"role": "tool", "tool_call_id": "1", "content": "2"}
    record = {
        "tools": [{"type": "function", "function": tool}],
        "messages": [{"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}, result],
    }
    with Mock() as mock:
        report(*mock.flags, "--prompts", save(lines([record])))
    messages = [{"role": "assistant", "tool_calls": [call]}, result]
    assert mock.requests[0].chat == pb.Chat(tools=[tool], messages=messages)


def test_eval_scores_texts_as_paragraphs(tiny, save):
    expected = report("eval", tiny, *CPU, "--text", save("\n\n".join(QUESTIONS)))
    for contents in TEXTS:
        assert report("eval", tiny, *CPU, "--text", save(contents)) == expected, contents


def test_eval_scores_chats_as_the_template_writes_them(tiny, save):
    source = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (tiny / "chat_template.jinja").write_text(source + "{{ 'Reply:' if add_generation_prompt }}")
    written = [
        f"<|im_start|>user: {text}\n<|im_start|>assistant: Who knows?\n" for text in QUESTIONS
    ]
    expected = report("eval", tiny, *CPU, "--text", save("".join(written)))
    for contents in CHATS:
        assert report("eval", tiny, *CPU, "--text", save(contents)) == expected, contents


def test_quantize_calibrates_and_scores_on_every_shape(tiny, save):
    def outcome(contents):
        path = save(contents)
        files = ("--calibration", path, "--eval-text", path, "--output", f"{path}-out")
        made = report("quantize", tiny, *CPU, "--method", "round", *files)
        return made["recipe"]["calibration"]["sha256"], made["perplexity"]

    texts, chats = ({outcome(contents) for contents in kind} for kind in (TEXTS, CHATS))
    assert (len(texts), len(chats), len(texts | chats)) == (1, 1, 2)


def test_every_command_gives_the_same_note_and_the_same_errors(tiny, save, tmp_path):
    (tiny / "tokenizer_config.json").write_bytes(b"{}")
    with Server(tiny) as server:
        for command in (
            ("loadtest", "--server", server.address, "--new-tokens", 1, "--prompts"),
            ("eval", tiny, *CPU, "--text"),
            ("quantize", tiny, *CPU, "--method=round", "--output", tmp_path / "o", "--calibration"),
        ):
            path = save(TEXTS[1] + '{"txet": "a"}')
            assert f"{path}: line 4: expected a JSON record with" in error(*command, path)
            path = save(TEXTS[1] + CHATS[0].splitlines()[0])
            assert f"{path}: line 4 is a chat, but the model has no" in error(*command, path)
            path = save(TEXTS[1] + '{"text": null}')
            result = run(*command, path)
            assert result.returncode == 0, result.stderr
            assert f"{path}: left out 1 empty record; the first is at line 4" in result.stderr


def test_a_chat_that_the_template_refuses_is_left_out_with_a_note(tiny, save, tmp_path):
    (tiny / "chat_template.jinja").write_text(
        "{% if messages[0].role != 'user' %}{{ raise_exception('users first') }}{% endif %}"
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    odd = lines([{"conversations": [{"from": "gpt", "value": "As I was saying"}]}])
    for command in (
        ("eval", tiny, *CPU, "--text"),
        ("quantize", tiny, *CPU, "--method=round", "--output", tmp_path / "o", "--calibration"),
    ):
        assert "users first" in error(*command, save(odd))
        result = run(*command, save(CHATS[0] + odd * 2))
        assert result.returncode == 0, result.stderr
        assert "left out 2 chats that the template refuses" in result.stderr
    whole, mixed = (report("eval", tiny, *CPU, "--text", save(one + CHATS[0])) for one in ("", odd))
    assert whole == mixed
