"""The page of a run on a GPU. Its results are made up."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from stored_runs import result, store


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    times = {"time_us": 50, "eager_time_us": 25, "speedup": 0.5, "device_time_us": 5, "eager_device_time_us": 20}
    fell_back = result(backend="onnxruntime", cpu_nodes=["Erf"], kernel_speedup=4, **times)
    store(folder, [result(kernel_speedup=4, **times), fell_back], device="cuda")
    finished = cli("report", folder)
    assert (folder / "index.html").exists(), finished
    return SimpleNamespace(out=folder)


def test_means_are_by_device_time_and_a_case_shows_both_clocks(visit):
    expect(visit().locator("body")).to_contain_text("4.00\N{MULTIPLICATION SIGN} of 1")
    timings = visit("#/case/a").locator("#timings")
    for text in ("Kernel speedup", "on the CPU: Erf"):
        expect(timings).to_contain_text(text)
    assert len({row.locator("th, td").count() for row in timings.locator("tr").all()}) == 1
