"""A process that outlives the coordinator just long enough to end its workers, even after `kill -9`.

It reads `+GROUP` and `-GROUP` lines. When its input closes, it kills the process groups that are left and removes the
scratch folder, with the shared memory that is linked there. It runs as a script, and imports only the standard library.
"""

import contextlib
import os
import shutil
import signal
import sys

MARKER = "DIFFTEST_WORKER"


def marker(leader: int, scratch: str) -> dict[str, str]:
    """A variable that the programs which a worker starts inherit. It finds them once they have lost their parent."""
    return {MARKER: f"{leader}:{scratch}"}


def _offspring(leader: int, scratch: str) -> set[int]:
    """On Linux, what the process has started, even in a session of its own."""
    entry = os.fsencode(f"{MARKER}={marker(leader, scratch)[MARKER]}")
    parents, found = {}, {leader}
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as status:
            parents[int(name)] = int(status.read().rpartition(b")")[2].split()[1])
            with open(f"/proc/{name}/environ", "rb") as environment:
                found |= {int(name)} if entry in environment.read().split(b"\0") else set()
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found - {leader}


def end(leader: int, scratch: str) -> None:
    """Kill the process's group, and whatever else it started."""
    for pid in (-leader, *_offspring(leader, scratch)):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def main(scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        end(group, scratch)
    for name in os.listdir(scratch) if os.path.isdir(scratch) else ():
        with contextlib.suppress(OSError):
            if (target := os.readlink(os.path.join(scratch, name))) == f"/dev/shm/{name}":
                os.unlink(target)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
