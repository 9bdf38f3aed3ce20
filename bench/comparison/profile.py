"""Where a core's time goes for each native write, by sampling it."""

import re
from collections import Counter
from pathlib import Path

from .page import Rows
from .rig import Node, Rig, run

# A sample belongs to the first part whose pattern its function's name matches.
PARTS = {
    "Copy out of the client's ring": r"memmove|memcpy",
    "CRC32C: the relay's, which the replicas store": r"checksum|crc32c",
    "Copies into three images": r"streaming",
    "Replicas: messages, stamps, votes, fences": r"[Rr]eplica|tercet_store|Message::send",
    "Relay: requests, stream, votes, answers, idle turns": r"",
}


def nanoseconds(rig: Rig, node: Node, depth: int) -> dict[str, float]:
    threads = Path(f"/proc/{node.process.pid}/task").iterdir()
    core = next(thread.name for thread in threads if (thread / "comm").read_text() == "core-0\n")
    data, flags = (
        rig.folder() / "samples",
        ["--poll", "busy", "--depth", depth, "--warmup", "0s", "--time", "5s"],
    )
    before = node.status()["cores"][0]["operations"]
    # Only user space, which needs no privilege.
    run(
        "perf",
        "record",
        "-e",
        "cpu-clock:u",
        "-F",
        2000,
        "-t",
        core,
        "-o",
        data,
        "--",
        *node.bench_command(*flags),
    )
    each_write = 5e9 / (node.status()["cores"][0]["operations"] - before)
    samples = Counter(
        next(part for part, pattern in PARTS.items() if re.search(pattern, line))
        for line in run("perf", "script", "-i", data, "-F", "ip,sym").splitlines()
    )
    return {part: each_write * samples[part] / samples.total() for part in PARTS} | {
        "All": each_write
    }


def measure(rig: Rig) -> Rows:
    node = rig.up("--poll", "busy")
    shallow, deep = (nanoseconds(rig, node, depth) for depth in (1, 32))
    rows = [
        [part, f"{round(shallow[part], -1):,.0f}", f"{round(deep[part], -1):,.0f}"]
        for part in shallow
    ]
    return [["Nanoseconds of the core for each write", "Depth 1", "Depth 32"], *rows]
