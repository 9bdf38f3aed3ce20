"""Durable writes, beside the disk's own rate and beside a volume that waits for no disk."""

from functools import partial

from .page import Rows
from .rig import FLUSHING, Node, Rig, fio
from .targets import HEADINGS, Race, race, write_rate

# What the noise between two equal relays can hide.
FREE = 0.95


def on_a_disk(rig: Rig) -> list[Race]:
    folder = rig.folder("/var/tmp")
    direct = ["--direct=1", f"--filename={rig.folder('/var/tmp')}/image"]
    fio(*direct, "--size=256m", "--rw=write", "--bs=1m", "--end_fsync=1")

    def ours(*load: object) -> float:
        # A busy core would take fio's CPU, so it lives for one run.
        with Rig(1) as own:
            node = own.tercet("up", folder, "--size", "256MiB", "--replicas", 1, "--poll", "busy")
            return float(node.bench("--time", "1s", *load)["iops"])

    ours("--fill")
    small = partial(write_rate, *direct, "--rw=randwrite", "--bs=4k", "--fdatasync=1")
    first, second = race(rig, ours, small)
    races = [Race("4 KiB, depth 1, one replica on a disk", "fio, synced", 0.8, first, second)]
    large = ["--rw=write", "--bs=1m", "--iodepth=8", "--ioengine=io_uring"]
    first, second = race(
        rig,
        partial(ours, "--rw", "write", "--bs", "1MiB", "--depth", 8),
        partial(write_rate, *direct, *large),
    )
    return [*races, Race("1 MiB, depth 8, the same", "fio, unsynced", 0.8, first, second)]


def in_memory(rig: Rig) -> list[Race]:
    def rate(node: Node, depth: int) -> float:
        load = partial(node.bench, "--time", "100ms", "--depth", depth)
        return float(node.with_all_current(load)["iops"])

    races = []
    with Rig(rig.rounds * 3) as own:
        nodes = own.up(), own.up(*FLUSHING)
        for depth in (1, 32):
            first, second = race(own, *(partial(rate, node, depth) for node in nodes))
            measure = f"4 KiB, depth {depth}, three replicas in memory"
            races.append(Race(measure, "`flush`", FREE, first, second))
    return races


def measure(rig: Rig) -> Rows:
    return [HEADINGS, *(each.row() for each in on_a_disk(rig) + in_memory(rig))]
