"""A guest's writes through vhost-user, beside QEMU's quorum driver."""

import json
from functools import partial
from pathlib import Path

from . import peers
from .page import Rows
from .rig import TERCET, Rig, run, until
from .targets import HEADINGS, Race, race

TARGET = 3


def measure(rig: Rig) -> Rows:
    # Two CPUs leave none for attach, so it shares the driver's. Both then yield while they wait.
    beside_driver = ["taskset", "--cpu-list", rig.client_cpu, TERCET]
    node, ours = rig.up(), rig.folder() / "disk.sock"
    native = f"shm:{node.directory}/native.sock"
    rig.spawn(*beside_driver, "attach", "--connect", native, "--vhost-user", ours)
    until("attach", ours.exists)
    theirs = peers.qemu_local(rig, peers.vhost_user_export)

    def rate(socket: Path, depth: int) -> float:
        load = ["--connect", f"vhost-user:{socket}", "--depth", depth, "--time", "1s"]
        flags = ["--overwrite", "--json", "--cores", "any", "--poll", "busy"]
        return float(json.loads(run(*beside_driver, "bench", "volume", *load, *flags))["iops"])

    rows = [HEADINGS]
    for depth in (1, 32):
        through_attach = partial(node.with_all_current, partial(rate, ours, depth))
        first, second = race(rig, through_attach, partial(rate, theirs, depth))
        rows.append(Race(f"4 KiB write, depth {depth}", "QEMU", TARGET, first, second).row())
    return rows
