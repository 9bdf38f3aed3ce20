"""A quiet volume beside a flood on the same core, and how closely caps hold."""

import json
import statistics
from collections.abc import Iterator
from functools import partial

from .page import Rows
from .rig import TIMEOUT_SECONDS, Node, Rig, run, until

MIB = 1 << 20
FLOOD = ["--rw", "write", "--bs", "1MiB", "--depth", "32"]
# The three programs share two CPUs, so the clients do not spin.
POLITE = ["--cores", "any", "--spin", "0us"]
FLOOD_CAPS = {"No settings": ("", 5), "Capped at 50 MiB/s": ("50MiB", 1.5)}
CAP_ERROR_MAX = 0.1


def set_caps(node: Node, iops: object = "", bandwidth: object = "") -> None:
    caps = [f"--iops={iops}", f"--bandwidth={bandwidth}"]
    run(node.binary, "volume", "set", "--dir", node.directory, "--volume", "vol0", *caps)


def two_volumes(rig: Rig, place: str) -> Node:
    if place == "On a disk":
        node = rig.tercet("up", rig.folder("/var/tmp"), "--size", "256MiB")
    elif place == "In memory":
        node = rig.tercet("up", rig.folder(), "--size", "256MiB")
    else:
        node, _ = rig.cluster("tcp", "256MiB", "/var/tmp")
    run(node.binary, "volume", "create", "quiet", "--size", "64MiB", "--dir", node.directory)
    for volume in ("vol0", "quiet"):
        node.bench("--volume", volume, "--fill", "--time", "1ms")
    return node


def quiet_run(node: Node) -> tuple[float, ...]:
    """The median and the 99th percentile, in microseconds."""
    latency = node.bench("--volume", "quiet", "--time", "1s", *POLITE)["latency_ns"]
    return latency["p50"] / 1000, latency["p99"] / 1000


def beside_flood(node: Node, cap: str) -> tuple[float, ...]:
    """As `quiet_run`, and then the flood's MiB a second."""

    def written() -> int:
        return int(node.status()["volumes"][0]["bytes_written"])

    set_caps(node, bandwidth=cap)
    with Rig(1) as rig:
        before = written()
        flood = rig.spawn(*node.bench_command("--volume", "vol0", "--time", "2s", *FLOOD, *POLITE))
        until("the flood", lambda: written() > before + 8 * MIB)
        quiet = quiet_run(node)
        if flood.poll() is not None:
            raise SystemExit("the flood had ended before the quiet client")
        return *quiet, json.loads(flood.communicate(timeout=TIMEOUT_SECONDS)[0])["iops"]


def neighbour_rows(rig: Rig, place: str) -> Iterator[list[str]]:
    node = two_volumes(rig, place)
    floods = {name: partial(beside_flood, node, cap) for name, (cap, _) in FLOOD_CAPS.items()}
    runs = rig.in_turns({"alone": partial(quiet_run, node)} | floods)
    medians = {
        name: [statistics.median(column) for column in zip(*rounds, strict=True)]
        for name, rounds in runs.items()
    }
    alone = medians["alone"][0]
    for name, (_, target) in FLOOD_CAPS.items():
        p50, p99, flood = medians[name]
        verdict = "met" if p50 / alone <= target else "**missed**"
        yield [
            place,
            f"{name}: {flood:,.0f} MiB/s",
            f"{alone:,.0f} µs",
            f"{p50:,.0f} µs",
            f"{p99:,.0f} µs",
            f"{p50 / alone:.2f}",
            f"≤ {target:g}, {verdict}",
        ]


def neighbours(rig: Rig) -> Rows:
    rows = [["Replicas", "Flood", "Quiet p50, alone", "Beside it", "p99", "Ratio", "Target"]]
    for place in ("On a disk", "On a disk, over tcp", "In memory"):
        with Rig(rig.rounds) as own:
            rows += neighbour_rows(own, place)
    return rows


def caps(rig: Rig) -> Rows:
    rows, node = [["Cap", "Load", "Measured", "Error", "Target"]], rig.up()
    small = ("4 KiB at depth 32", ["--depth", "32"], 1)
    large = ("1 MiB at depth 32", FLOOD, MIB)
    for (load, flags, unit), cap in [(small, 100), (small, 20_000), (large, 50), (large, 500)]:
        name = "/s" if unit == 1 else " MiB/s"
        set_caps(node, **{"iops" if unit == 1 else "bandwidth": cap * unit})
        rate = statistics.median(
            node.bench("--time", "2s", *flags)["iops"] for _ in range(rig.rounds)
        )
        error = rate / cap - 1
        target = f"within 10%, {'met' if abs(error) <= CAP_ERROR_MAX else '**missed**'}"
        rows.append([f"{cap:,}{name}", load, f"{rate:,.1f}{name}", f"{error:+.1%}", target])
    return rows
