from pathlib import Path

import pytest

from difftest.sources import load


@pytest.fixture
def read(tmp_path):
    """Load text or bytes from a file whose name says nothing of its format."""

    def read(content, name="sample"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load([str(path)])

    return read


@pytest.fixture(scope="session")
def shared():
    """The folder beside the checkout that holds the whole dataset, which is not distributed with difftest."""
    path = Path(__file__).resolve().parents[3] / "shared"
    if not (path / "corpus").is_dir():
        pytest.skip("the whole dataset is not beside the checkout")
    return path
