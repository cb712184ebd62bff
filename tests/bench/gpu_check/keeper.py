"""Runs a command, and ends it and all its descendants once standard input is closed.

python keeper.py COMMAND...

The kernel closes that pipe however gpu-check ends, so nothing outlives it, even after SIGKILL.
SIGTERM is passed on to the command. The exit status is the command's, as a shell gives it.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
CANNOT_RUN = 127


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):  # It ended meanwhile.
            continue
        if parent == os.getpid():
            found.append(int(stat.parent.name))
    return found


def end_descendants() -> None:
    """Each generation's orphans become our children, even those in a session of their own."""
    while orphans := children():
        for child in orphans:
            os.kill(child, signal.SIGKILL)
        for child in orphans:
            os.waitpid(child, 0)


def main() -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        print(error)
        return CANNOT_RUN
    signal.signal(signal.SIGTERM, lambda *_: command.terminate())

    def kill_at_end_of_input() -> None:
        os.read(0, 1)
        command.kill()

    threading.Thread(target=kill_at_end_of_input, daemon=True).start()
    status = command.wait()
    end_descendants()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
