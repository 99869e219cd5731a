"""A real Ray cluster, inside a network namespace that has only a loopback device."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

# Ray takes 127.0.0.1 to mean the address that faces outward, so the loopback device gets a second one.
_HOST = "192.0.2.1"
ADDRESS = f"{_HOST}:6379"
_RAY = str(Path(sys.executable).with_name("ray"))


def wait_for(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


class NoNamespace(Exception):
    pass


class Namespace:
    def __init__(self, folder):
        """`folder` needs a short path, since Ray keeps sockets there."""
        self.folder = folder
        self._token = secrets.token_hex(32)
        script = f"ip link set lo up && ip address add {_HOST}/32 dev lo && ip route && echo ready && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            self._holder = subprocess.Popen(["unshare", "-rn", "sh", "-c", script], text=True, **pipes)
        except OSError as error:
            raise NoNamespace(str(error)) from None
        if (said := self._holder.stdout.readline().strip()) != "ready":
            self._holder.communicate()
            raise NoNamespace(said)
        self._network = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        assert self._network != os.readlink("/proc/self/ns/net")

    def start(self, *command, env=None, **options):
        settings = {
            "HOME": self.folder,
            "RAY_TMPDIR": self.folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._token,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_memory_monitor_refresh_ms": 0,
            "RAY_worker_niceness": 0,
            "RAY_enable_worker_prestart": 0,
            "RAY_prestart_worker_first_driver": 0,
            # A loaded machine is not a dead one.
            "RAY_health_check_failure_threshold": 20,
            "RAY_agent_register_timeout_ms": 240_000,
            "RAY_worker_register_timeout_seconds": 240,
        }
        environment = os.environ | {key: str(value) for key, value in (settings | (env or {})).items()}
        enter = ["nsenter", "--target", str(self._holder.pid), "--user", "--net", "--preserve-credentials"]
        return subprocess.Popen([*enter, *map(str, command)], env=environment, text=True, **options)

    def difftest(self, *args, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.start(sys.executable, "-m", "difftest", *args, **pipes, **options)

    def node(self, name, hidden, env=None, tries=5):
        """The first must be called head. The node sees an empty folder in place of `hidden`."""
        head = ["--head", "--port=6379", "--include-dashboard=false"] if name == "head" else [f"--address={ADDRESS}"]
        ports = 20000 if name == "head" else 21000
        ray = [_RAY, "start", *head, "--block", "--disable-usage-stats", "--num-cpus=1", "--num-gpus=0"]
        ray += ["--object-store-memory=80000000", f"--min-worker-port={ports}", f"--max-worker-port={ports + 99}"]
        ray += [f"--node-ip-address={_HOST}"]
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
        log, scratch = self.folder / f"{name}.log", self.folder / name
        scratch.mkdir(exist_ok=True)
        with log.open("w") as file:
            env = {"TMPDIR": scratch, "PYTHONUNBUFFERED": 1} | (env or {})
            process = self.start(*hide, *ray, env=env, stdout=file, stderr=file, cwd=scratch)
        wait_for(lambda: "runtime started" in log.read_text() or process.poll() is not None, f"the node {name}")
        # Ray gives a node a fixed 30 s to start, which a loaded machine may miss.
        if process.poll() is not None and "timed out" in log.read_text().lower() and tries > 1:
            return self.node(name, hidden, env, tries - 1)
        assert process.poll() is None, log.read_text()
        return psutil.Process(process.pid)

    def processes(self):
        """All that run in the namespace, and so were started through it."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self._network:
                    found.append(process)
        return found

    def close(self):
        while others := [process for process in self.processes() if process.pid != self._holder.pid]:
            kill(others)
            time.sleep(0.1)
        self._holder.communicate()
