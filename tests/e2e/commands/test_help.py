"""The help pages, and what a command line with a mistake gets."""

import re
import shlex

import pytest
from harness import error, output, run


def commands(*path):
    """Every command below this one that runs by itself, as the help lists them."""
    page = output(*path, "--help")
    if "COMMAND" not in re.search("^Usage: .*", page, re.M)[0]:
        return [path]
    names = re.findall(r"^  ([a-z]+)  +[A-Z]", page, re.M)
    return [found for name in names for found in commands(*path, name)]


def test_the_first_page_groups_the_commands_and_names_the_http_apis():
    page = output()
    assert page == output("--help") == output("help")
    assert re.search(r"^Manage a server:\n  health ", page, re.M)
    for words in ("OpenAI", "Anthropic", "a page at /", "--config", "Examples:"):
        assert words in page
    assert output("help", "serve") == output("serve", "-h")
    assert re.search(r"^Security:\n  --tls-cert FILE ", output("serve", "--help"), re.M)


def test_every_page_fits_and_its_examples_parse(tmp_path):
    # An unknown flag or word is reported first, so this error shows that there was none.
    unreadable = ["--config", tmp_path / "missing.toml"]
    paths = commands()
    assert {("serve",), ("loadtest",), ("completion",)} < set(paths)
    for path in paths:
        page = output(*path, "--help")
        assert max(map(len, page.splitlines())) <= 100, path
        examples = re.findall(r"^Examples:\n((?:  bitsift .*\n)+)", page, re.M)
        for line in "".join(examples).splitlines():
            result = run(*shlex.split(line)[1:], *unreadable)
            assert result.returncode == 2 and "missing.toml" in result.stderr, line
    assert "missing.toml" not in error("serve", "--gone", *unreadable, status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sevre m --quantize int8", "unknown command sevre: did you mean serve? (see"),
        ("help quantise", "unknown command quantise: did you mean quantize?"),
        ("run m", "unknown command run: did you mean chat?"),
        ("frobnicate", "unknown command frobnicate (see `bitsift --help`)"),
        ("serve m --quantise int4 --name a", "unknown option --quantise: did you mean --quantize?"),
        ("serve m --max_batch 1", "unknown option --max_batch: did you mean --max-batch?"),
        ("serve m -context 9", "unknown option -context: did you mean --context?"),
        ("serve m --max-model-len 9", "did you mean --context?"),
        ("serve --model m", "unknown option --model: did you mean MODEL?"),
        ("serve m --apikey=hunter2", "unknown option --apikey: did you mean --api-key? (see"),
        ("serve m --frobnicate", "unknown option --frobnicate (see `bitsift serve --help`)"),
        ("generate --temp 0 hi", "unknown option --temp: did you mean --temperature or --templ"),
        ("generate why not", 'unexpected "not"; text with spaces needs quotes'),
        ("eval m --txt a", "unknown option --txt: did you mean --text?"),
        ("--quantize int8 serve m", "--quantize must come after the command"),
        ("completion csh", "expected bash, zsh or fish"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    assert message in error(*arguments.split(), status=2)


def test_help_needs_no_sound_variables():
    env = {"BITSIFT_MAX_BATCH": "x", "BITSIFT_CONFIG": "/missing"}
    assert output("serve", "--help", env=env) == output("serve", "--help")
    assert output("completion", "bash", env=env) == output("completion", "bash")
