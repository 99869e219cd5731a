import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from invoking import Invoke

from difftest.processes import workers
from difftest.processes.forks import Template, can_fork
from difftest.processes.nursery import Nursery
from difftest.processes.workers import ProcessWorker
from difftest.results.outcomes import WorkerLost
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.worker.requests import TRIVIAL, Compile

ENVIRONMENT = dict(os.environ)
pytestmark = pytest.mark.skipif(not can_fork(), reason="workers are not forked here")


@pytest.fixture(scope="module")
def worker():
    nursery = Nursery()
    worker = ProcessWorker(BackendSpec(EAGER), Settings(device="cpu"), nursery)
    yield worker
    nursery.close()
    worker.stop()


@pytest.fixture(autouse=True)
def steady_environment(monkeypatch):
    """A worker is forked only in the environment that its template had, and pytest names each test there."""
    monkeypatch.setattr(workers, "_environment", lambda _: {"OPENBLAS_NUM_THREADS": "1", **ENVIRONMENT})


def process_of(worker):
    return psutil.Process(worker.call(Invoke("os", "getpid")))


@pytest.mark.parametrize(
    ("call", "said"), [(("os", "_exit", 3), "exited with status 3"), (("os", "abort"), "was killed by SIGABRT")]
)
def test_a_forked_workers_death_is_described_and_the_next_has_the_same_template(worker, call, said):
    first = process_of(worker)
    template = first.ppid()
    assert template != os.getpid()
    assert os.getpgid(first.pid) == first.pid
    with pytest.raises(WorkerLost, match=said):
        worker.call(Invoke(*call))
    assert process_of(worker).ppid() == template


def test_the_status_of_a_copy_that_dies_at_once_is_not_taken_for_its_id():
    code = "import os, socket, sys; from difftest.processes import forks; "
    code += "forks._become_worker = lambda *_: os._exit(1); forks._make_copies(socket.socket(fileno=int(sys.argv[1])))"
    ours, theirs = socket.socketpair()
    with theirs, open(os.devnull) as nowhere:
        process = subprocess.Popen([sys.executable, "-c", code, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        template = Template(process, ours)
        try:
            assert template.fork(nowhere.fileno(), nowhere.fileno(), 60) is None
            assert process.poll() is None
        finally:
            template.close()


def test_a_worker_is_replaced_only_once_it_has_grown(worker):
    first = process_of(worker)
    worker.recycle()
    worker.recycle()
    assert process_of(worker) == first
    worker.call(Invoke("builtins", "exec", "import sys; sys.hoard = b'x' * 300_000_000"))
    worker.recycle()
    assert process_of(worker) != first


def test_workers_outlive_their_template_and_then_start_afresh(worker):
    first = process_of(worker)
    template = first.parent()
    assert template.ppid() == os.getpid()
    template.send_signal(signal.SIGKILL)
    assert process_of(worker) == first
    worker.stop()
    assert process_of(worker).ppid() == os.getpid()


def test_a_setup_file_runs_once_in_a_new_interpreter_and_holds_in_its_copies(tmp_path):
    setup, nursery = tmp_path / "setup.py", Nursery()
    setup.write_text(f"import sys\nsys.patched = True\nopen({str(tmp_path / 'log')!r}, 'a').write('ran')\n")
    worker = ProcessWorker(BackendSpec("onnxruntime", setup=(str(setup),)), Settings(device="cpu"), nursery)
    try:
        for _ in range(2):
            assert worker.call(Invoke("builtins", "eval", "__import__('sys').patched"))
            assert process_of(worker).parent().ppid() == os.getpid()
            worker.stop()
    finally:
        nursery.close()
    assert (tmp_path / "log").read_text() == "ran"


@pytest.mark.parametrize(("name", "is_copied"), [("onnxruntime", True), ("inductor", True), ("xla", False)])
def test_a_backend_that_has_no_threads_starts_once_for_all_its_workers(name, is_copied):
    nursery, settings = Nursery(), Settings(device="cpu", threads=3)
    first, second = (ProcessWorker(BackendSpec(name), settings, nursery) for _ in range(2))
    try:
        assert first.start().problem is None
        parent = process_of(first).parent()
        assert (parent.ppid() != os.getpid()) == is_copied
        if is_copied:
            first.call(Invoke("builtins", "exec", "import sys; sys.spoilt = True"))
            with pytest.raises(WorkerLost, match="was killed by SIGABRT"):
                first.call(Invoke("os", "abort"))
            for worker in (first, second):
                assert process_of(worker).parent() == parent
                assert not worker.call(Invoke("builtins", "eval", "hasattr(__import__('sys'), 'spoilt')"))
                assert worker.call(Invoke("torch", "get_num_threads")) == 3
                assert worker.call(Compile(TRIVIAL)) is None
    finally:
        nursery.close()
    assert not psutil.pid_exists(parent.pid) or parent.status() == psutil.STATUS_ZOMBIE
