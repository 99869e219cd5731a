"""`difftest cache`."""

from typing import Annotated

import typer

from difftest.cache.database import cache_files
from difftest.cache.folder import cache_folder, kernels_bound, results_bound
from difftest.cache.kernels import kernels_folder, kernels_size, trim_kernels
from difftest.cli.terminal import print_table, say
from difftest.errors import UsageError


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"


def _clear() -> None:
    try:
        for path in cache_files(cache_folder()):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot remove {error.filename}: {error.strerror}") from None
    if not trim_kernels(0):
        raise UsageError(f"the results are gone, but a run is using {kernels_folder()}, or it is read-only")
    say("The caches are empty.")


def cache(clear: Annotated[bool, typer.Option("--clear", help="Empty them.")] = False) -> None:
    """Show the caches of results and of compiled kernels, or empty them."""
    if clear:
        _clear()
    folder = cache_folder()
    stored = sum(path.stat().st_size for path in cache_files(folder))
    rows = [
        ["results", _size(stored), _size(results_bound()), str(folder)],
        ["kernels", _size(kernels_size()), _size(kernels_bound()), str(kernels_folder())],
    ]
    print_table(["cache", "size", "bound", "folder"], rows)
