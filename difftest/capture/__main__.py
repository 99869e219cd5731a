"""The process of `difftest capture`: it runs a script as `python SCRIPT` would, under a capture."""

import json
import os
import sys
from typing import Any

from difftest.capture.context import Capture
from difftest.capture.script import run_script, say


class _Reported(Capture):
    """Says on standard error what it wrote."""

    def _save(self, recorder: Any) -> None:
        try:
            super()._save(recorder)
        except OSError as error:
            say(f"cannot write to {self.files.folder}: {error.strerror or error}")
            sys.stdout.flush()
            os._exit(2)
        for note in self.notes:
            say(note)
        if self.rows:
            values = f", {self.with_values:,} of them with real values," if self.with_values else ""
            say(f"{self.calls:,} calls as {self.rows:,} rows and {self.chains:,} chains{values} in {self.files.folder}")

    def end(self, process: int) -> None:
        self.finish()
        if not self.rows and os.getpid() == process:
            say("no traces were written: this process made no ATen call that a trace can hold")


def main() -> None:
    capture, process = _Reported(**json.loads(sys.argv[1])), os.getpid()
    run_script(sys.argv[2:], capture.start, lambda: capture.end(process))


if __name__ == "__main__":
    main()
