"""Processes and directories that last for one measurement."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
TERCET = ROOT / "target/release/tercet"
SHARED_HOST = ["--cores", "any", "--spin", "0us"]
FLUSHING = ["--durability", "flush"]
TIMEOUT_SECONDS = 120

Key = TypeVar("Key")
Value = TypeVar("Value")
Process = subprocess.Popen[str]


def run(*command: object, timeout: float = TIMEOUT_SECONDS, any_exit: bool = False) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, check=False)
    if done.returncode != 0 and not (any_exit and done.stdout):
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def until(what: str, holds: Callable[[], object], detail: Callable[[], str] = str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}{detail()}")
        time.sleep(0.02)


def fio(*flags: str, timeout: float = TIMEOUT_SECONDS) -> Any:
    text = run("fio", "--name=load", "--thread", "--output-format=json", *flags, timeout=timeout)
    return json.loads(text[text.index("{") :])["jobs"][0]


def over_nbd(socket: Path) -> list[str]:
    return ["--ioengine=nbd", f"--uri=nbd+unix:///?socket={socket}"]


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


@dataclass
class Node:
    """A tercet process."""

    process: Process
    directory: Path
    ready: str
    binary: Path

    @property
    def nbd(self) -> Path:
        return self.directory / "nbd.sock"

    @property
    def nbd_uri(self) -> str:
        return f"nbd+unix:///?socket={self.nbd}"

    def status(self) -> Any:
        """Whatever its exit code says of the process's health."""
        command = [self.binary, "status", "--dir", self.directory, "--json"]
        return json.loads(run(*command, any_exit=True))

    def bench_command(self, *flags: object) -> list[object]:
        return [
            self.binary,
            "bench",
            "volume",
            "--connect",
            f"shm:{self.directory}/native.sock",
            "--overwrite",
            "--json",
            *flags,
        ]

    def bench(self, *flags: object) -> Any:
        return json.loads(run(*self.bench_command(*flags)))

    def await_current(self) -> int:
        """Returns how often its replicas have been away."""

        def replicas() -> list[Any]:
            return [
                replica for volume in self.status()["volumes"] for replica in volume["replicas"]
            ]

        def absent() -> list[Any]:
            return [replica for replica in replicas() if replica["state"] != "current"]

        until("every replica", lambda: not absent(), lambda: f"; not current: {absent()}")
        return sum(replica["disconnections"] for replica in replicas())

    def with_all_current(self, measure: Callable[[], Value]) -> Value:
        """A run counts only if no replica left during it."""
        for _ in range(5):
            before, result = self.await_current(), measure()
            if self.await_current() == before:
                return result
            print("a replica left during a run, which is repeated", flush=True)
        raise SystemExit("a replica left in each of five runs")


class Rig(contextlib.ExitStack):
    def __init__(self, rounds: int, binary: Path = TERCET) -> None:
        """`binary` serves, and is the native client too: each release has its own protocol."""
        super().__init__()
        self.rounds, self.binary = rounds, binary
        self.client_cpu, *_, self.server_cpu = sorted(os.sched_getaffinity(0))

    def folder(self, parent: str = "/dev/shm") -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="compare-", dir=parent)))

    def spawn(self, *command: object, stop: int = signal.SIGTERM) -> Process:
        words = [str(word) for word in command]
        process = self.enter_context(
            subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        )
        self.callback(process.wait)
        self.callback(process.send_signal, stop)
        self.callback(process.send_signal, signal.SIGCONT)
        return process

    def announced(self, *arguments: object) -> tuple[Process, str]:
        process = self.spawn(self.binary, *arguments)
        ready = process.stdout.readline() if process.stdout else ""
        if not ready:
            raise SystemExit(f"this did not start: tercet {' '.join(map(str, arguments))}")
        return process, ready.strip()

    def tercet(self, role: str, directory: Path, *flags: object) -> Node:
        process, ready = self.announced(role, "--dir", directory, *flags)
        return Node(process, directory, ready, self.binary)

    def up(self, *flags: object, parent: str = "/dev/shm") -> Node:
        """With every block written, so that no run is timed allocating."""
        node = self.tercet("up", self.folder(parent), "--size", "256MiB", *flags)
        node.bench("--fill", "--time", "1ms")
        return node

    def cluster(
        self, provider: str, size: str, parent: str = "/dev/shm"
    ) -> tuple[Node, list[Node]]:
        """A relay and three replicas, each in a process of its own."""
        replicas = []
        for folder in (self.folder(parent) for _ in range(3)):
            address = "tcp:127.0.0.1:0" if provider == "tcp" else f"shm:{folder}/replica.sock"
            replicas.append(self.tercet("replica", folder, "--listen", address, *SHARED_HOST))
        return self.relay(replicas, "--size", size), replicas

    def relay(self, replicas: list[Node], *flags: object) -> Node:
        addresses = [replica.ready.rpartition(" at ")[2] for replica in replicas]
        return self.tercet("relay", self.folder(), "--replica", *addresses, *SHARED_HOST, *flags)

    def in_turns(self, contestants: Mapping[Key, Callable[[], Value]]) -> dict[Key, list[Value]]:
        """Each runs once in each round, so that the machine's moods fall on all alike."""
        rounds = [
            {name: measure() for name, measure in contestants.items()} for _ in range(self.rounds)
        ]
        return {name: [results[name] for results in rounds] for name in contestants}
