"""What thousands of idle volumes cost two relays with etcd, and how soon they fail over."""

import os
import re
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .page import Rows
from .rig import SHARED_HOST, Node, Rig, median_ratio, run, until

# How many volumes, and how many replicas each has.
CASES = [(1000, 3), (1000, 1), (10_000, 1)]
IDLE_SECONDS = 10
SETTLING_SECONDS = 3


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def proc(node: Node, name: str) -> Path:
    return Path(f"/proc/{node.process.pid}/{name}")


def resident_mib(node: Node) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", proc(node, "status").read_text())[0]) / 1024


def cpu_seconds(node: Node) -> float:
    user, system = proc(node, "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def serving(node: Node) -> int:
    return sum(volume["state"] == "serving" for volume in node.status()["volumes"])


@dataclass
class Cluster:
    """The first relay serves every volume."""

    relays: list[Node]
    replicas: list[Node]
    creation_seconds: float

    @staticmethod
    def start(rig: Rig, count: int, copies: int) -> "Cluster":
        folder = rig.folder()
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        rig.spawn(
            *["etcd", "--data-dir", folder / "etcd", f"--initial-cluster=default={peers}"],
            *["--listen-client-urls", clients, "--advertise-client-urls", clients],
            *["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers],
        )
        listen = ["--listen", "tcp:127.0.0.1:0", *SHARED_HOST]
        replicas = [rig.tercet("replica", rig.folder(), *listen) for _ in range(copies)]
        addresses = [replica.ready.rpartition(" at ")[2] for replica in replicas]
        config = folder / "tercet.toml"
        volume = "[[volume]]\nname = 'v{}'\nsize = '64MiB'\nreplicas = {}\n"
        config.write_text("".join(volume.format(index, addresses) for index in range(count)))
        relays: list[Node] = []

        def start_relay(name: str) -> None:
            flags = ["--config", config, "--etcd", clients, "--name", name, *SHARED_HOST]
            relays.append(rig.tercet("serve", rig.folder(), *flags))

        seconds = timed(lambda: start_relay("a")) - SETTLING_SECONDS
        start_relay("b")
        return Cluster(relays, replicas, seconds)

    def rate(self, *flags: object) -> float:
        flags = ("--volume", "v0", "--depth", 32, "--time", "1s", *SHARED_HOST, *flags)
        return float(self.relays[0].bench(*flags)["iops"])


def column(rig: Rig, count: int, copies: int) -> list[str]:
    alone, many = Cluster.start(rig, 1, copies), Cluster.start(rig, count, copies)
    time.sleep(IDLE_SECONDS)
    nodes = [*many.relays, many.replicas[0]]
    pairs = list(zip(nodes, [*alone.relays, alone.replicas[0]], strict=True))
    before = [cpu_seconds(node) for node in nodes]
    time.sleep(IDLE_SECONDS)
    spent = [cpu_seconds(node) - then for node, then in zip(nodes, before, strict=True)]

    def more(measure: Callable[[Node], float], form: str, each: int = 1) -> str:
        return ", ".join(format((measure(it) - measure(lone)) / each, form) for it, lone in pairs)

    cells = [
        more(resident_mib, ".2f", count - 1),
        more(lambda node: len(os.listdir(proc(node, "fd"))), ".0f"),
        more(lambda node: len(os.listdir(proc(node, "task"))), ".0f"),
        ", ".join(f"{seconds / IDLE_SECONDS:.1%}" for seconds in spent),
        f"{many.creation_seconds:.1f} s",
    ]
    first, second = many.relays
    command = [first.binary, "status", "--dir", first.directory, "--json"]
    cells.append(f"{statistics.median(timed(lambda: run(*command)) for _ in range(5)):.2f} s")
    for cluster in (alone, many):
        cluster.rate("--fill")
    rates = rig.in_turns({"alone": alone.rate, "many": many.rate})
    cells.append(f"{median_ratio(rates['many'], rates['alone']):.2f}")

    killed = time.time()
    first.process.kill()
    # Each look at `status` takes CPU time from the failover.
    time.sleep(count / 500)
    until("the failover", lambda: serving(second) == count)
    last = max(volume["since_unix_ms"] for volume in second.status()["volumes"])
    return [*cells, f"{last / 1000 - killed:.2f} s"]


def measure(rig: Rig) -> Rows:
    names = [
        "MiB for each volume",
        "Descriptors, beyond those for one volume",
        "Threads, likewise",
        "CPU while idle",
        "Creating them all, and serving them",
        "`status --json`",
        "One busy volume's rate, as a part of its rate alone",
        "From a kill until the standby serves them all",
    ]
    columns = []
    for count, copies in CASES:
        with Rig(rig.rounds) as own:
            columns.append(column(own, count, copies))
    heading = ["Volumes, and copies of each", *(f"{count:,} of {each}" for count, each in CASES)]
    return [heading, *(list(row) for row in zip(names, *columns, strict=True))]
