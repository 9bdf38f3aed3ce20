"""Encrypted TCP beside plain TCP."""

import json
from collections.abc import Callable, Iterator
from functools import partial

from .page import Rows
from .rig import SHARED_HOST, TERCET, Node, Rig, run
from .targets import HEADINGS, Race, race

TARGET = 0.7
POLICIES = ("always", "off")
LOAD = ["--depth", "32", "--time", "1s", "--json"]


def address_of(ready: str) -> str:
    return next(word.rstrip(",;") for word in ready.split() if word.startswith("tcp:"))


def volume_rate(node: Node, connect: str, *flags: str) -> float:
    command = [TERCET, "bench", "volume", "--connect", connect, "--overwrite", *LOAD, *flags]
    return float(json.loads(node.with_all_current(partial(run, *command)))["iops"])


def compare(rig: Rig, measure: str, rate: Callable[[str], float]) -> Race:
    encrypted, plain = race(rig, *(partial(rate, policy) for policy in POLICIES))
    return Race(f"{measure}, depth 32", "plain", TARGET, encrypted, plain)


def native_client(rig: Rig) -> Iterator[Race]:
    """The client's wish decides, so one relay serves both."""
    native = f"shm:{(folder := rig.folder())}/native.sock"
    node = rig.tercet(
        "up", folder, "--size", "256MiB", "--native", native, "--native", "tcp:127.0.0.1:0"
    )
    node.bench("--fill", "--time", "1ms")
    for name in ("write", "read"):
        rate = partial(
            volume_rate, node, address_of(node.ready), f"--rw=rand{name}", "--encryption"
        )
        yield compare(rig, f"Native 4 KiB {name} over tcp", rate)


def replica_links(rig: Rig) -> Iterator[Race]:
    def cluster(policy: str) -> Node:
        listen = ["--listen", "tcp:127.0.0.1:0", *SHARED_HOST]
        replicas = [rig.tercet("replica", rig.folder(), *listen) for _ in range(3)]
        relay = rig.relay(replicas, "--size", "256MiB", "--encryption", policy)
        relay.bench("--fill", "--time", "1ms")
        return relay

    relays = {policy: cluster(policy) for policy in POLICIES}

    def rate(policy: str) -> float:
        return volume_rate(relays[policy], f"shm:{relays[policy].directory}/native.sock")

    yield compare(rig, "Native 4 KiB write, three replicas over tcp", rate)


def measure(rig: Rig) -> Rows:
    rows = [[HEADINGS[0], "Encrypted", *HEADINGS[2:]]]
    for group in (native_client, replica_links):
        with Rig(rig.rounds) as own:
            rows += [race.row() for race in group(own)]
    return rows
