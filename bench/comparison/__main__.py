"""Reruns the measurements in PERF.md, and writes its tables and plots.

It takes about half an hour, two idle CPUs, 12 GiB in /dev/shm and 4 GiB in /var/tmp.
`deploy/install-packages bench` installs the peers and the profiler.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from . import (
    checksums,
    cluster,
    durable,
    encryption,
    faults,
    guests,
    latency,
    page,
    profile,
    scaling,
    shares,
    snapshots,
    targets,
)
from .rig import ROOT, Rig

SECTIONS = {
    "durable": durable.measure,
    "targets": targets.measure,
    "guests": guests.measure,
    "latency": latency.measure,
    "profile": profile.measure,
    "scaling": scaling.measure,
    "cluster": cluster.measure,
    "encryption": encryption.measure,
    "neighbours": shares.neighbours,
    "caps": shares.caps,
    "snapshot-pauses": snapshots.pauses,
    "snapshot-overwrites": snapshots.overwrites,
    "frozen": faults.frozen_replica,
    "takeover": faults.takeover,
}
# These need --earlier.
BESIDE_EARLIER = {"checksums": checksums.rates, "checksum-memory": checksums.memory}
PROGRAMS = [
    "cargo",
    "cc",
    "etcd",
    "fio",
    "nbdkit",
    "perf",
    "qemu-io",
    "qemu-storage-daemon",
    "ucx_perftest",
]


def main() -> None:
    parser = argparse.ArgumentParser("bench/compare", description=__doc__)
    names = [*SECTIONS, *BESIDE_EARLIER]
    parser.add_argument("--only", choices=names, action="append", help="may be repeated")
    parser.add_argument(
        "--earlier", type=Path, metavar="BINARY", help=f"a release build of {checksums.RELEASE}"
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=9, metavar="N")
    flags = parser.parse_args()
    sections = dict(SECTIONS)
    if flags.earlier:
        earlier = flags.earlier.resolve()
        sections |= {name: partial(way, earlier=earlier) for name, way in BESIDE_EARLIER.items()}
    if not set(flags.only or []) <= set(sections):
        sys.exit("that section needs --earlier")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(f"{', '.join(missing)} not found; run `deploy/install-packages bench`")
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("this needs two CPUs")
    subprocess.run(
        ["cargo", "build", "--release", "--locked", "--target-dir", "target"], cwd=ROOT, check=True
    )

    # So that every process and file is cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in flags.only or sections:
        print(f"measuring: {name}", flush=True)
        with Rig(flags.rounds) as rig:
            text = page.table(sections[name](rig))
        print(text, flush=True)
        page.replace(name, text)
    page.replace("machine", page.machine())


if __name__ == "__main__":
    main()
