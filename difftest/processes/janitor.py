"""A process that outlives the coordinator just long enough to end its workers, even after `kill -9`.

It reads `+GROUP` and `-GROUP` lines. When its input closes, it kills the process groups that are left and removes the
scratch folder. It runs as a script, and imports only the standard library.
"""

import contextlib
import os
import shutil
import signal
import sys


def main(scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
