"""What a frozen replica and a takeover cost."""

import re
import signal
import statistics
import subprocess
import threading
import time
from pathlib import Path

from . import peers
from .page import Rows
from .rig import Node, Process, Rig, fio, over_nbd, run

HANG_SECONDS = 20

# Operations a second, p99 in microseconds, and the longest wait in milliseconds.
Outcome = tuple[float, float, float]


def send(process: Process | None, number: int) -> None:
    if process:
        process.send_signal(number)


def load(nbd_socket: Path, victim: Process | None = None) -> Outcome | None:
    """None if it hangs. Latencies are the worse of reads' and writes'. Any I/O error is fatal."""
    freezing = threading.Timer(1, send, [victim, signal.SIGSTOP])
    freezing.start()
    try:
        flags = [
            "--size=256m",
            "--rw=randrw",
            "--bs=4k",
            "--iodepth=16",
            "--time_based",
            "--runtime=4",
        ]
        job = fio(*over_nbd(nbd_socket), *flags, timeout=HANG_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        freezing.join()
        send(victim, signal.SIGCONT)
    latencies = [job[kind]["clat_ns"] for kind in ("read", "write")]
    p99 = max(latency["percentile"]["99.000000"] for latency in latencies)
    return (
        job["read"]["iops"] + job["write"]["iops"],
        p99 / 1e3,
        max(latency["max"] for latency in latencies) / 1e6,
    )


def row(name: str, outcomes: list[Outcome | None], memory: str = "") -> list[str]:
    ended = [outcome for outcome in outcomes if outcome]
    if len(ended) < len(outcomes):
        return [name, f"no end after {HANG_SECONDS} s", "", "", memory]
    rates, tails, longest = zip(*ended, strict=True)
    return [
        name,
        *(
            f"{figure:,.0f}"
            for figure in (statistics.median(rates), statistics.median(tails), max(longest))
        ),
        memory,
    ]


def mebibytes(node: Node, key: str) -> str:
    found = re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())
    return f"{int(found[1]) / 1024:.0f}" if found else "unknown"


def frozen_replica(rig: Rig) -> Rows:
    relay, replicas = rig.cluster("shm", "256MiB")
    relay.bench("--fill", "--time", "1ms")
    healthy, memory = [load(relay.nbd)], mebibytes(relay, "VmHWM")
    frozen: list[list[Outcome | None]] = [[] for _ in replicas]
    for _ in range(max(rig.rounds // 3, 1)):
        for replica, outcomes in zip(replicas, frozen, strict=True):
            healthy.append(relay.with_all_current(lambda: load(relay.nbd)))
            outcomes.append(load(relay.nbd, replica.process))
    quorum, children = peers.qemu_remote(rig)
    return [
        ["", "Operations a second", "p99, µs", "Longest, ms", "Relay's peak memory, MiB"],
        row("Healthy", healthy, memory),
        *(
            row(f"Replica {index} frozen", outcomes, mebibytes(relay, "VmHWM"))
            for index, outcomes in enumerate(frozen)
        ),
        row("QEMU remote, healthy", [load(quorum)]),
        row("QEMU remote, one frozen", [load(quorum, children[2])]),
    ]


def takeover(rig: Rig) -> Rows:
    rows = [
        [
            "Volume",
            "Takeover, ms",
            "A replica's own memory when new, MiB",
            "With every region written",
        ]
    ]
    for name, size in (("256 MiB", 256 << 20), ("1 TiB", 1 << 40)):
        # On a disk, since in memory each write would take a whole chunk.
        relay, replicas = rig.cluster("shm", str(size), parent="/var/tmp")
        when_new = mebibytes(replicas[0], "RssAnon")
        # One block in each region of 64 MiB, so that every table of stamps exists.
        fio(
            *over_nbd(relay.nbd),
            f"--size={size}",
            f"--io_size={size >> 14}",
            "--rw=write:65532k",
            "--bs=4k",
            "--iodepth=32",
        )
        relay.await_current()
        when_written, times = mebibytes(replicas[0], "RssAnon"), []
        for _ in range(rig.rounds):
            start = time.monotonic()
            nbd_socket = rig.relay(replicas, "--takeover").nbd
            run("qemu-io", "-f", "raw", f"nbd+unix:///?socket={nbd_socket}", "-c", "read 0 4k")
            times.append(time.monotonic() - start)
        rows.append([name, f"{statistics.median(times) * 1000:.0f}", when_new, when_written])
    return rows
