"""Tab completion, in the real shells."""

import os
import pty
import re
import select
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, TIMEOUT, check, output

# What is typed after `bitsift`, and what Tab makes of it.
LINES = {
    "ser": "serve",
    "serve m --max-ba": "serve m --max-batch",
    "chat --system serve --temper": "chat --system serve --temperature",
    "serve --kv-cache i": "serve --kv-cache int8",
    "serve --grpc 127.0.0.1:1 --log-format=j": "serve --grpc 127.0.0.1:1 --log-format=json",
    "bench --device cp": "bench --device cpu",
    "serve --config sett": "serve --config settings.toml",
    "serve --config=sett": "serve --config=settings.toml",
    "serve --admin-dir fol": "serve --admin-dir folder",
    "inspect wei": "inspect weights.gguf",
    "serve --name sett": "serve --name sett",
    "completion z": "completion zsh",
}


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("settings.toml", "weights.gguf"):
        Path(name).touch()
    for name in ("folder", "bin"):
        Path(name).mkdir()
    Path("bin/bitsift").symlink_to(Path(PROGRAM).resolve())
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(tmp_path), "TERM": "vt100", "PS1": "$ "}


def type_with_tabs(shell, setup, env):
    """Types each line and a Tab on a terminal, and has the shell print the line, not run it."""
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(shell, env=env, start_new_session=True, **terminal) as process:
        try:

            def enter(keys):
                os.write(ours, f"{keys}\n".encode())
                screen = b""
                while not (printed := re.search(rb"<<([^%<>]*)>>", screen)):
                    assert select.select([ours], [], [], TIMEOUT)[0], screen
                    screen += os.read(ours, 4096)
                return printed[1].decode()

            enter(f"""show() {{ printf '<<%s>>\\n' "$*"; }}; {setup}; show""")
            return [enter(f"bitsift {line}\t\x01show ") for line in LINES]
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def assert_completed(lines):
    assert [line.removeprefix("bitsift ").rstrip("/") for line in lines] == list(LINES.values())


def test_bash(env):
    assert_completed(type_with_tabs(["bash", "--norc"], "source <(bitsift completion bash)", env))


@pytest.mark.parametrize(
    "setup",
    [
        "compinit -uD; source <(bitsift completion zsh)",
        "bitsift completion zsh >bin/_bitsift; fpath=(~/bin $fpath); compinit -uD",
    ],
)
def test_zsh(env, setup):
    assert_completed(type_with_tabs(["zsh", "-f"], f"bindkey -e; autoload compinit; {setup}", env))


def test_fish(env):
    script = """
        bitsift completion fish | source
        for line in $argv; echo (complete -C "bitsift $line" | string split -f1 \\t); end"""
    found = check("fish", "--no-config", "-c", script, *LINES, env=env).splitlines()
    assert_completed(
        re.sub(r"\S+$", word, line) if word else line
        for line, word in zip(LINES, found, strict=True)
    )


def offered(*words):
    return {line.split("\t")[0] for line in output("__complete", *words).splitlines()[1:]}


def test_offers_what_the_help_lists():
    assert offered("") == set(re.findall(r"^  ([a-z]+)  +[A-Z]", output("--help"), re.M))
    for command in ("serve", "chat", "health"):
        listed = re.findall(r"^  (?:-h, )?(--[\w-]+)", output(command, "--help"), re.M)
        assert offered(command, "-") == set(listed)
    assert offered("serve", "--kv-cache", "") == {"f16", "f32", "int8", "fp8"}
    assert offered("serve", "--api-key", "") == offered("chat", "--system", "") == set()
