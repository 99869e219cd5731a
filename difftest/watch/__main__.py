"""The process of `difftest watch`: the script runs unchanged, and the watch starts with its first `torch.compile`."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from difftest.capture.script import run_script


def main() -> None:
    settings = json.loads(sys.argv[1])
    endings: list[Callable[[], None]] = []

    def after_torch() -> None:
        torch = sys.modules["torch"]
        plain = torch.compile

        # Importing Inductor any sooner would miss the variables that the script sets for it.
        @functools.wraps(plain)
        def first_compile(*args: Any, **kwargs: Any) -> Any:
            if torch.compile is first_compile:
                vars(torch)["compile"] = plain
                from difftest.watch.watcher import Watcher

                endings.append(Watcher(**settings).end)
            return plain(*args, **kwargs)

        vars(torch)["compile"] = first_compile

    def at_end() -> None:
        for end in endings:
            end()

    run_script(sys.argv[2:], after_torch, at_end)


if __name__ == "__main__":
    main()
