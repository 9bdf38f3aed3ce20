"""The parts of PERF.md that are written for it."""

import os
import platform
import re
from pathlib import Path

from .rig import ROOT

Rows = list[list[str]]


def table(rows: Rows) -> str:
    """The headings come first."""
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    )


def replace(name: str, text: str) -> None:
    path, start, end = ROOT / "PERF.md", f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise SystemExit(f"{path} has no {start} with {end} after it")
    path.write_text(f"{before}{start}\n{text}\n{end}{after}", encoding="utf-8")


def machine() -> str:
    about = Path("/proc/cpuinfo").read_text()
    models = re.findall(r"model name\s*: (.*)", about) or [platform.machine()]
    kind = "a virtual machine" if " hypervisor" in about else "a machine"
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return (
        f"Measured on {kind} with {os.cpu_count()} CPUs ({models[0]}), "
        f"{system} and Linux {platform.release().split('-')[0]}."
    )
