import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def xla_rules():
    """The script that checks every rule; these tests run a slice of it."""
    spec = importlib.util.spec_from_file_location("xla_rules", Path(__file__).parents[3] / "benchmarks/xla_rules.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def xla(xla_rules):
    return xla_rules.Xla(xla_rules.QUICK)
