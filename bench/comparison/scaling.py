"""What more volumes, connections and size cost each write."""

import signal
import socket
import statistics
from collections.abc import Callable
from functools import partial

from .page import Rows
from .rig import SHARED_HOST, Node, Rig, median_ratio, until


def serve(rig: Rig, volumes: int = 1, filled: int = 1, size: str = "64MiB") -> Node:
    folder = rig.folder()
    replicas = "replicas = ['local:a', 'local:b', 'local:c']"
    config = folder / "tercet.toml"
    config.write_text(
        "".join(
            f"[[volume]]\nname = 'v{index}'\nsize = '{size}'\n{replicas}\n"
            for index in range(volumes)
        )
    )
    node = rig.tercet("serve", folder, "--config", config)
    for index in range(filled):
        node.bench("--volume", f"v{index}", "--fill", "--time", "1ms")
    return node


def with_idle_nbd(rig: Rig, count: int) -> Node:
    node = serve(rig)
    for _ in range(count):
        client = rig.enter_context(socket.socket(socket.AF_UNIX))
        client.connect(str(node.nbd))
        # The client's flags, and then NBD_OPT_EXPORT_NAME for the default export.
        client.sendall(b"\0\0\0\3IHAVEOPT\0\0\0\1\0\0\0\0")
        client.recv(18 + 10, socket.MSG_WAITALL)
    return node


def with_idle_native(rig: Rig, count: int) -> Node:
    """Each is a benchmark that is frozen after its first read."""
    node = serve(rig)

    def has_served_more(than: int) -> bool:
        return bool(node.status()["cores"][0]["operations"] > than)

    for _ in range(count):
        before = node.status()["cores"][0]["operations"]
        client = rig.spawn(
            *node.bench_command("--rw", "read", "--rate", 1, "--time", "1h", *SHARED_HOST)
        )
        until("a client", partial(has_served_more, before))
        client.send_signal(signal.SIGSTOP)
    return node


def busy_ns(rig: Rig, node: Node, volumes: list[int], *flags: object) -> float:
    """For each write, with a client for each item of `volumes`."""

    def measure() -> float:
        before = node.status()["cores"][0]
        common = ["--time", "500ms", "--warmup", "0s", "--cores", rig.client_cpu, *flags]
        clients = [
            rig.spawn(*node.bench_command("--volume", f"v{index}", *common)) for index in volumes
        ]
        for client in clients:
            client.communicate()
            if client.returncode != 0:
                raise SystemExit(f"{client.args!r} failed")
        after = node.status()["cores"][0]
        return float(
            (after["busy_ns"] - before["busy_ns"]) / (after["operations"] - before["operations"])
        )

    return node.with_all_current(measure)


def compare(rig: Rig, cases: dict[str, Callable[[], float]]) -> Rows:
    """The first case is the base."""
    results = rig.in_turns(cases)
    base = next(iter(results.values()))
    return [
        [name, f"{round(statistics.median(costs), -1):,.0f}", f"{median_ratio(costs, base):.2f}"]
        for name, costs in results.items()
    ]


def measure(rig: Rig) -> Rows:
    base = serve(rig)
    alone = {
        "One client at depth 1, one volume of 64 MiB": base,
        "The same on a second relay, to show the noise": serve(rig),
    }
    alone["A volume of 640 MiB"] = serve(rig, size="640MiB")
    for count in (10, 100):
        alone[f"Beside {count} idle volumes"] = serve(rig, volumes=count + 1)
        alone[f"Beside {count} idle native clients"] = with_idle_native(rig, count)
        alone[f"Beside {count} idle NBD clients"] = with_idle_nbd(rig, count)
    rows = compare(rig, {name: partial(busy_ns, rig, node, [0]) for name, node in alone.items()})

    # These clients share one CPU, so they sleep while they wait.
    crowds = {
        "One client at depth 32": (base, [0]),
        "Ten such clients on one volume": (base, [0] * 10),
        "Ten such clients on ten volumes": (serve(rig, volumes=10, filled=10), list(range(10))),
    }
    rows += compare(
        rig,
        {
            name: partial(busy_ns, rig, node, volumes, "--depth", 32, "--spin", "0us")
            for name, (node, volumes) in crowds.items()
        },
    )
    return [["Case", "Busy ns for each write", "Ratio"], *rows]
