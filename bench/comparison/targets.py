"""tercet beside its floor and its peers."""

import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from . import peers
from .page import Rows
from .rig import FLUSHING, TERCET, Rig, fio, median_ratio, over_nbd, run

HEADINGS = ["Measure", "tercet", "Beside", "Ratio", "Single rounds", "Target"]


@dataclass
class Race:
    measure: str
    beside: str
    target: float
    ours: list[float]
    theirs: list[float]
    is_latency: bool = False

    def row(self) -> list[str]:
        ratio = median_ratio(self.ours, self.theirs)
        rounds = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        figures = [statistics.median(side) for side in (self.ours, self.theirs)]
        ours, theirs = (
            f"{figure / 1000:.2f} µs" if self.is_latency else f"{figure:,.0f}/s"
            for figure in figures
        )
        is_met = ratio <= self.target if self.is_latency else ratio >= self.target
        bound = f"{'≤' if self.is_latency else '≥'} {self.target:g}"
        target = f"{bound}, {'met' if is_met else '**missed**'}"
        return [
            self.measure,
            ours,
            f"{self.beside}: {theirs}",
            f"{ratio:.2f}",
            f"{min(rounds):.2f} to {max(rounds):.2f}",
            target,
        ]


def race(rig: Rig, ours: Callable[[], Any], theirs: Callable[[], float]) -> list[list[Any]]:
    return list(rig.in_turns({"ours": ours, "theirs": theirs}).values())


def native(rig: Rig) -> Iterator[Race]:
    floor = peers.build_floor(rig)

    def ours(depth: int) -> Any:
        # A busy core would take the floor's CPU, so it lives for one run.
        with Rig(1) as own:
            node = own.up("--poll", "busy")
            return node.with_all_current(
                partial(node.bench, "--poll", "busy", "--depth", depth, "--time", "1s")
            )

    def floor_ns(depth: int) -> float:
        return float(run(floor, rig.client_cpu, rig.server_cpu, depth))

    runs, second = race(rig, partial(ours, 1), partial(floor_ns, 1))
    for figure in ("p50", "mean"):
        first = [results["latency_ns"][figure] for results in runs]
        measure = f"Native 4 KiB write, depth 1, {figure}"
        yield Race(measure, "floor", 1.25, first, second, is_latency=True)
    first, second = race(rig, lambda: ours(32)["iops"], lambda: 1e9 / floor_ns(32))
    yield Race("Native 4 KiB write, depth 32", "floor", 0.9, first, second)


def fabric(rig: Rig) -> Iterator[Race]:
    address = f"shm:{rig.folder()}/bench.sock"
    rig.announced("bench", "fabric", "--listen", address)

    def ours() -> float:
        results = json.loads(
            run(TERCET, "bench", "fabric", "--connect", address, "--time", "300ms", "--json")
        )
        return float(results["latency_ns"]["p50"])

    first, second = race(rig, ours, partial(peers.ucx_round_trip_ns, rig))
    yield Race("64 B round trip over shm", "UCX", 0.9, first, second, is_latency=True)


def write_rate(*flags: str) -> float:
    return float(fio("--size=256m", "--time_based", "--runtime=1", *flags)["write"]["iops"])


def nbd(rig: Rig) -> Iterator[Race]:
    up, (relay, _) = rig.up(), rig.cluster("tcp", "256MiB")
    relay.bench("--fill", "--time", "1ms")
    others = {
        "nbdkit": peers.nbdkit(rig)[1],
        "QEMU local": peers.qemu_local(rig),
        "QEMU remote": peers.qemu_remote(rig)[0],
    }
    small, deep = (["--rw=randwrite", "--bs=4k", f"--iodepth={depth}"] for depth in (1, 32))
    large = ["--rw=write", "--bs=1m", "--iodepth=8"]
    for nbd_socket in [up.nbd, relay.nbd, *others.values()]:
        write_rate(*over_nbd(nbd_socket), *large)

    def rate(nbd_socket: Path, load: list[str]) -> float:
        return write_rate(*over_nbd(nbd_socket), *load)

    for measure, node, load, beside, target in [
        ("NBD 4 KiB write, depth 1", up, small, "nbdkit", 1.1),
        ("NBD 4 KiB write, depth 32", up, deep, "nbdkit", 0.9),
        ("NBD 4 KiB write, depth 32", up, deep, "QEMU local", 3),
        ("NBD 1 MiB write, depth 8", up, large, "QEMU local", 1.5),
        ("NBD 4 KiB write, depth 32, replicas over tcp", relay, deep, "QEMU remote", 3),
    ]:
        ours = partial(node.with_all_current, partial(rate, node.nbd, load))
        first, second = race(rig, ours, partial(rate, others[beside], load))
        yield Race(measure, beside, target, first, second)


def disk(rig: Rig) -> Iterator[Race]:
    folder, direct = rig.folder("/var/tmp"), ["--direct=1", "--ioengine=io_uring"]
    direct.append(f"--filename={rig.folder('/var/tmp')}/image")
    fio(*direct, "--size=256m", "--rw=write", "--bs=1m", "--end_fsync=1")

    def ours(poll: str, *flags: str) -> float:
        # A busy core would take fio's CPU, so it lives for one run.
        with Rig(1) as own:
            shape = ["--size", "256MiB", "--replicas", "1", "--store", "uring", *FLUSHING]
            node = own.tercet("up", folder, *shape, "--poll", poll)
            load = partial(node.bench, "--poll", poll, "--depth", 32, "--time", "1s", *flags)
            return float(node.with_all_current(load)["iops"])

    ours("busy", "--fill")
    theirs = partial(write_rate, *direct, "--rw=randwrite", "--bs=4k", "--iodepth=32")
    for poll in ("busy", "adaptive"):
        first, second = race(rig, partial(ours, poll), theirs)
        yield Race(f"`uring` store on a disk, depth 32, `--poll {poll}`", "fio", 0.9, first, second)


def measure(rig: Rig) -> Rows:
    rows = [HEADINGS]
    for group in (native, fabric, nbd, disk):
        with Rig(rig.rounds) as own:
            rows += [race.row() for race in group(own)]
    return rows
