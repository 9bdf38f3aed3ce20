"""The shape of the native path's latency, as a table and two plots."""

from functools import partial

from .page import Rows
from .rig import ROOT, Rig

PLOTS = ROOT / "docs/plots"


def measure(rig: Rig) -> Rows:
    node = rig.up("--poll", "busy")
    sweep = partial(node.bench, "--poll", "busy", "--time", "2s")
    depths = ["--rw", "randwrite,randread", "--depth", "1,4,16,32"]
    runs = node.with_all_current(partial(sweep, *depths, "--plot", PLOTS / "depth.svg"))["runs"]
    most = max(run["iops"] for run in runs if run["rw"] == "randwrite")
    rates = ",".join(str(int(round(most * share, -3))) for share in (0.1, 0.3, 0.5, 0.7, 0.8))
    node.with_all_current(
        partial(sweep, "--depth", 32, "--rate", rates, "--plot", PLOTS / "rate.svg")
    )

    rows = [["4 KiB", "Depth", "Operations a second", "p50, µs", "p99", "p99.9", "p99.99"]]
    for run in runs:
        if run["depth"] in (1, 32):
            latencies = [
                f"{run['latency_ns'][key] / 1000:,.1f}" for key in ("p50", "p99", "p999", "p9999")
            ]
            rows.append([run["rw"], str(run["depth"]), f"{run['iops']:,.0f}", *latencies])
    return rows
