"""A child process whose output is read against a deadline."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

KEEPER = Path(__file__).with_name("keeper.py")
POLL_SECONDS = 0.1
# A process that is stuck in the driver cannot be killed, and must not hold up the others.
SECONDS_TO_DIE = 5


class OutOfTime(Exception):
    pass


class Process:
    """Leaving the `with` block ends it, and all that it started."""

    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str]) -> None:
        # In a session of its own, the keeper survives a signal to our process group.
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", KEEPER, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
        self._unread = b""

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._keeper.stdin and self._keeper.stdout
        self._keeper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(SECONDS_TO_DIE)
        self._keeper.stdout.close()

    def lines(self, deadline: Callable[[], float]) -> Iterator[str]:
        """Standard output and error, until they end. Raises OutOfTime, on the monotonic clock."""
        assert self._keeper.stdout
        pipe = self._keeper.stdout.fileno()
        while True:
            while b"\n" in self._unread:
                line, self._unread = self._unread.split(b"\n", 1)
                yield line.decode(errors="replace")
            if time.monotonic() >= deadline():
                raise OutOfTime
            if select.select([pipe], [], [], POLL_SECONDS)[0]:
                more = os.read(pipe, 1 << 16)
                if not more and not self._unread:
                    return
                self._unread += more or b"\n"

    def status(self) -> int:
        """Once the lines have ended."""
        return self._keeper.wait()

    def terminate(self) -> None:
        self._keeper.terminate()
