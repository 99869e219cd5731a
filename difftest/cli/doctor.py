"""`difftest doctor`."""

import platform
from typing import Annotated, Literal

import typer
from rich.text import Text

from difftest.cache.installation import build
from difftest.cli.terminal import Status, print_table, say
from difftest.registry import choose_backends
from difftest.runner.limits import available_memory
from difftest.runner.pool import Pool, cores
from difftest.settings import EAGER, Settings


def doctor(
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="auto is CUDA if torch sees a GPU.")] = "auto",
) -> None:
    """Show versions and devices, and what each backend lacks. Each one compiles and runs a small program."""
    say(f"difftest {build()}, Python {platform.python_version()}, {platform.platform()}")
    say(f"{cores()} cores, {available_memory() / 2**30:.1f} GiB of memory free")
    with Pool(choose_backends(None), Settings(device=device)) as pool:
        hellos = pool.greet_all()
    eager = hellos[EAGER]
    if eager.problem is None:
        numerics = ", ".join(f"{key} {value}" for key, value in eager.settings.items())
        say(f"Device: {eager.device} ({eager.hardware}); {numerics}")
        if eager.device == "cpu" and device == "auto":
            say("torch sees no GPU. `difftest doctor --device cuda` says why.")
    rows: list[list[str | Text]] = []
    for name, hello in hellos.items():
        versions = ", ".join(f"{library} {version}" for library, version in hello.versions.items())
        state = Text("ready", "green") if hello.problem is None else Text("not available", "red")
        rows.append([name, state, hello.problem or versions])
    print_table(["backend", "state", "details"], rows)
    raise typer.Exit(Status.OK if eager.problem is None else Status.USAGE)
