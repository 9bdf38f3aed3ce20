"""What snapshots cost a volume's clients, on a disk."""

import json
import statistics
from collections.abc import Iterator
from functools import partial

from .page import Rows
from .rig import TIMEOUT_SECONDS, Node, Rig, fio, over_nbd, run, until
from .targets import HEADINGS, Race

PAUSE_MS_MAX = 20
# How much each pass writes at each depth. The deep one is many times the redo log.
PASS_SIZES = {1: "32m", 32: "256m"}


def take(node: Node, name: str) -> None:
    run(node.binary, "snapshot", "create", name, "--dir", node.directory)


def longest_wait_ms(size: str, takes_one: bool) -> float:
    """Of a client that writes all over the volume, one block at a time."""
    with Rig(1) as rig:
        node = rig.tercet("up", rig.folder("/var/tmp"), "--size", size)
        node.await_current()
        load = rig.spawn(*node.bench_command("--time", "3s", "--warmup", "0s"))
        until("writes", lambda: node.status()["volumes"][0]["bytes_written"] > 0)
        if takes_one:
            take(node, "during")
        if load.poll() is not None:
            raise SystemExit("the load had ended before the snapshot was taken")
        results = json.loads(load.communicate(timeout=TIMEOUT_SECONDS)[0])
        return float(results["latency_ns"]["max"]) / 1e6


def pauses(rig: Rig) -> Rows:
    rows = [["Volume", "Longest write, with a snapshot", "Single rounds", "Without one", "Target"]]
    for size in ("1 GiB", "1 TiB"):
        wait = partial(longest_wait_ms, size.replace(" ", ""))
        waits = rig.in_turns({takes_one: partial(wait, takes_one) for takes_one in (True, False)})
        ours, plain = (statistics.median(side) for side in waits.values())
        rounds = f"{min(waits[True]):.1f} to {max(waits[True]):.1f} ms"
        target = f"< {PAUSE_MS_MAX} ms, {'met' if ours < PAUSE_MS_MAX else '**missed**'}"
        rows.append([size, f"{ours:.1f} ms", rounds, f"{plain:.1f} ms", target])
    return rows


def two_passes(depth: int, snapshots: int) -> list[float]:
    """The rates of two passes over the same blocks. In a pass, fio writes no block twice."""
    with Rig(1) as rig:
        node = rig.up("--replicas", 1, parent="/var/tmp")
        load = partial(fio, *over_nbd(node.nbd), "--rw=randwrite", "--bs=4k", "--size=256m")
        for number in range(snapshots):
            # So that each older snapshot holds blocks.
            if number > 0:
                run("qemu-io", "-f", "raw", "-c", f"write {number}M 64k", node.nbd_uri)
            take(node, f"number-{number}")
        shape = [f"--iodepth={depth}", f"--io_size={PASS_SIZES[depth]}", "--randseed=1"]
        return [float(load(*shape)["write"]["iops"]) for _ in range(2)]


def races(rig: Rig, depth: int) -> Iterator[Race]:
    rates = rig.in_turns({count: partial(two_passes, depth, count) for count in (0, 1, 200)})
    for count, snapshots in [(1, "1 snapshot"), (200, "200 snapshots")]:
        for index, (when, target) in enumerate([("first touch", 0.5), ("afterwards", 0.95)]):
            ours, plain = ([passes[index] for passes in rates[side]] for side in (count, 0))
            yield Race(f"4 KiB, depth {depth}, {snapshots}, {when}", "none", target, ours, plain)


def overwrites(rig: Rig) -> Rows:
    return [HEADINGS, *(race.row() for depth in PASS_SIZES for race in races(rig, depth))]
