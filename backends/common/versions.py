"""What identifies the build of a backend."""

import torch


def torch_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "torch commit": torch.version.git_version[:12]}
