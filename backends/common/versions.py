"""What identifies the build of a backend."""

import hashlib
from pathlib import Path

import torch


def torch_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "torch commit": torch.version.git_version[:12]}


def file_version(path: str | Path) -> str:
    """Stands in for the version of a user's own file, so that a run is not resumed after the file has changed."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12]
