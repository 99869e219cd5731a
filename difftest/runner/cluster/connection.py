"""All that difftest asks of Ray: joining a cluster, and calling an agent on each of its nodes."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from difftest.errors import UsageError
from difftest.processes.nursery import Stopped
from difftest.results.outcomes import InternalFault
from difftest.runner.cluster.agent import Agent
from difftest.worker.requests import Reply

_SECONDS_TO_CONNECT = 10.0
_SECONDS_TO_CLOSE = 10.0
# Ray takes a moment to count the resources of a job that has just ended as free.
_SECONDS_TO_SETTLE = 5.0
_POLL = 0.25
# A gRPC server, as a head is, answers HTTP/2's preface with a frame of settings.
_HTTP2_SETTINGS = b"\x04"
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _HTTP2_SETTINGS + bytes(5)
# Ray would kill an actor's janitor with it, before that has ended the workers and removed their files.
_RUNTIME = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class NodeLost(Exception):
    """The node is gone, or its agent is."""


@dataclass(frozen=True)
class Machine:
    """A node, with its free resources."""

    id: str
    name: str
    cores: int
    gpus: int


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # By default, Ray tries for many minutes to reach what may be no cluster at all.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs difftest's ray extra: pip install '.[ray]' in its checkout") from None
    return ray


def _probe(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        advice = " Ray Client is not supported: run difftest on the head node." if address.startswith("ray:") else ""
        raise UsageError(f"--ray takes the head node's HOST:PORT, or auto, not {address!r}.{advice}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT) as server:
            # Ray would spend minutes on another service's port, such as its dashboard's.
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                server.sendall(_HTTP2_GREETING)
                if server.makefile("rb").read(4)[3:] != _HTTP2_SETTINGS:
                    raise ConnectionError("the port is another service's, and a head's is usually 6379")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"no Ray cluster answers at {address}: {getattr(error, 'strerror', None) or error}") from None


class AgentCall(Protocol):
    def __call__(self, method: Callable[..., Reply], *args: Any, timeout: float = ...) -> Reply:
        """Call one of `Agent`'s methods on a node."""


class Connection:
    """Leaving the `with` block ends every agent."""

    def __init__(self, address: str) -> None:
        self._ray = _import_ray()
        self._actors: list[Any] = []
        self._closed = False
        # Threads are inside Ray only while they are counted here, since Ray cannot be shut down under them.
        self._inside = 0
        self._changed = threading.Condition()
        if address != "auto":
            _probe(address)
        try:
            self._ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            why = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise UsageError(
                f"cannot join a Ray cluster at {address}: {why} (difftest must run on one of the cluster's machines)"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _use(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        with self._changed:
            if self._closed:
                raise Stopped
            self._inside += 1
        try:
            return function(*args, **kwargs)
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def machines(self) -> list[Machine]:
        from ray._private.state import available_resources_per_node

        deadline = time.monotonic() + _SECONDS_TO_SETTLE
        while True:
            nodes = [node for node in self._ray.nodes() if node["Alive"]]
            free = available_resources_per_node()
            machines = [_machine(node, free.get(node["NodeID"], {})) for node in nodes]
            if machines == [_machine(node, node["Resources"]) for node in nodes] or time.monotonic() > deadline:
                return sorted(machines, key=lambda machine: machine.name)
            time.sleep(_POLL)

    def place(self, machine: Machine, calls: int) -> Any:
        """An agent that holds the machine's resources, and takes that many calls at once."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = NodeAffinitySchedulingStrategy(machine.id, soft=False)
        options = {"num_cpus": machine.cores, "num_gpus": machine.gpus, "max_concurrency": calls}
        actor = self._use(self._ray.remote(scheduling_strategy=there, runtime_env=_RUNTIME, **options)(Agent).remote)
        self._actors.append(actor)
        return actor

    def call(self, actor: Any, method: Callable[..., Reply], *args: Any, timeout: float = float("inf")) -> Reply:
        """Raises `NodeLost`, `InternalFault` if the method raised, or `Stopped` once the connection is closed."""
        errors, deadline = self._ray.exceptions, time.monotonic() + timeout
        try:
            answer = self._use(getattr(actor, method.__name__).remote, *args)
            while not self._use(self._ray.wait, [answer], timeout=_POLL)[0]:
                if time.monotonic() > deadline:
                    raise NodeLost(f"no answer within {timeout:g} s")
            reply: Reply = self._use(self._ray.get, answer)
            return reply
        except errors.RayTaskError as error:
            raise InternalFault(str(error)) from None
        except errors.RayError as error:
            if getattr(error, "actor_init_failed", False):
                raise InternalFault(str(error)) from None
            raise NodeLost(type(error).__name__) from None

    def dismiss(self, actor: Any) -> None:
        self._use(self._ray.kill, actor)

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.wait_for(lambda: not self._inside, _SECONDS_TO_CLOSE)
        try:
            closing = [actor.close.remote() for actor in self._actors]
            if closing:
                self._ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
            for actor in self._actors:
                self._ray.kill(actor)
        finally:
            self._ray.shutdown()


def _machine(node: dict[str, Any], resources: dict[str, float]) -> Machine:
    name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, node {node['NodeID'][:8]})"
    return Machine(node["NodeID"], name, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))
