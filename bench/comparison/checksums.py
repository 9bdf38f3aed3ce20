"""What stored checksums cost, beside a tercet that has none."""

import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .page import Rows
from .rig import FLUSHING, TERCET, Node, Rig, fio, over_nbd
from .targets import HEADINGS, Race, race

RELEASE = "51432ad"
# The machine's speed swings by half within a second, so each round is cut into short turns.
TURNS = 7
# One write for each page of checksums, over half as much again as the cache holds.
SCATTERED = ["--rw=write:3068k", "--bs=4k", "--size=96g", "--io_size=128m", "--iodepth=32"]


def over_tcp(rig: Rig) -> Node:
    relay, _ = rig.cluster("tcp", "256MiB")
    relay.bench("--fill", "--time", "1ms")
    return relay


def unsynced(rig: Rig) -> list[str]:
    """That is the earlier release's default, and it has no such flag."""
    return FLUSHING if rig.binary == TERCET else []


def on_a_disk(rig: Rig) -> Node:
    return rig.up(*unsynced(rig), parent="/var/tmp")


SETUPS: dict[str, Callable[[Rig], Node]] = {
    "in memory": Rig.up,
    "in memory, replicas over tcp": over_tcp,
    "on a disk": on_a_disk,
}


def rates(rig: Rig, earlier: Path) -> Rows:
    def rate(node: Node, *load: object) -> float:
        return float(node.with_all_current(partial(node.bench, "--time", "100ms", *load))["iops"])

    def long_rate(node: Node, *load: object) -> float:
        """Long enough to include the saving of checksums, whose sync holds up the whole disk."""
        result = node.with_all_current(partial(node.bench, "--time", "6s", *load))
        # What is saved once the writes pause must not fall into the other side's turn.
        time.sleep(1.2)
        os.sync()
        return float(result["iops"])

    rows = [HEADINGS]
    for place, start in SETUPS.items():
        with Rig(rig.rounds * TURNS) as ours, Rig(rig.rounds, earlier) as theirs:
            nodes = start(ours), start(theirs)
            for kind, depth in [("write", 1), ("write", 32), ("read", 1), ("read", 32)]:
                load = ["--rw", f"rand{kind}", "--depth", depth]
                is_long = kind == "write" and start is on_a_disk
                turns, way = (rig, long_rate) if is_long else (ours, rate)
                first, second = race(turns, *(partial(way, node, *load) for node in nodes))
                measure = f"4 KiB {kind}, depth {depth}, {place}"
                rows.append(Race(measure, RELEASE, 0.9, first, second).row())
    return rows


def own_mebibytes(binary: Path, size: str) -> float:
    with Rig(1, binary) as rig:
        shape = ["--size", size, "--replicas", "1", *unsynced(rig)]
        node = rig.tercet("up", rig.folder("/var/tmp"), *shape)
        fio(*over_nbd(node.nbd), *SCATTERED)
        status = Path(f"/proc/{node.process.pid}/status").read_text(encoding="utf-8")
        return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1024


def memory(_: Rig, earlier: Path) -> Rows:
    rows = [["Volume", "Memory, MiB", f"With {RELEASE}", "Difference"]]
    for size in ("1 TiB", "10 TiB"):
        ours, theirs = (own_mebibytes(side, size.replace(" ", "")) for side in (TERCET, earlier))
        rows.append([size, *(f"{figure:.0f}" for figure in (ours, theirs, ours - theirs))])
    return rows
