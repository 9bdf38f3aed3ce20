"""The programs that tercet is measured beside."""

import signal
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path

from .rig import ROOT, Process, Rig, run, until

IMAGE_BYTES = 256 << 20

Export = Callable[[Path], list[str]]


def image(rig: Rig) -> Path:
    path = rig.folder() / "image"
    path.write_bytes(b"\xff" * IMAGE_BYTES)
    return path


def nbdkit(rig: Rig, *flags: str) -> tuple[Process, Path]:
    nbd_socket = rig.folder() / "nbd.sock"
    process = rig.spawn(
        "nbdkit",
        "--foreground",
        "--unix",
        nbd_socket,
        *flags,
        "file",
        image(rig),
        stop=signal.SIGKILL,
    )
    until("nbdkit", nbd_socket.exists)
    return process, nbd_socket


def nbd_export(path: Path) -> list[str]:
    return [
        f"--nbd-server=addr.type=unix,addr.path={path}",
        "--export=type=nbd,id=all,node-name=all,name=,writable=on",
    ]


def vhost_user_export(path: Path) -> list[str]:
    export = f"type=vhost-user-blk,id=all,node-name=all,writable=on,addr.type=unix,addr.path={path}"
    # Only a thread of its own polls.
    return ["--object=iothread,id=thread", f"--export={export},iothread=thread"]


def qemu_quorum(rig: Rig, children: list[str], export: Export = nbd_export) -> Path:
    path = rig.folder() / "export.sock"
    flags = [f"--blockdev=node-name=child{index},{child}" for index, child in enumerate(children)]
    members = ",".join(f"children.{index}=child{index}" for index in range(len(children)))
    flags += [
        f"--blockdev=node-name=all,driver=quorum,vote-threshold=2,read-pattern=fifo,{members}",
        *export(path),
    ]
    rig.spawn("qemu-storage-daemon", *flags, stop=signal.SIGKILL)
    until("QEMU", path.exists)
    return path


def qemu_local(rig: Rig, export: Export = nbd_export) -> Path:
    children = [f"driver=file,aio=io_uring,filename={image(rig)}" for _ in range(3)]
    return qemu_quorum(rig, children, export)


def qemu_remote(rig: Rig) -> tuple[Path, list[Process]]:
    # Otherwise each read first looks for holes, which on tmpfs takes milliseconds.
    processes, nbd_sockets = zip(
        *(nbdkit(rig, "--filter=noextents") for _ in range(3)), strict=True
    )
    children = [
        f"driver=nbd,server.type=unix,server.path={nbd_socket}" for nbd_socket in nbd_sockets
    ]
    return qemu_quorum(rig, children), list(processes)


def build_floor(rig: Rig) -> Path:
    # /dev/shm may forbid programs.
    program = rig.folder(str(ROOT / "target")) / "floor"
    run("cc", "-O2", "-pthread", ROOT / "bench/floor.c", "-o", program)
    return program


def ucx_round_trip_ns(rig: Rig) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = ["env", "UCX_TLS=shm", "ucx_perftest", "-p", str(port)]
    server = rig.spawn(*program, "-c", rig.server_cpu)
    client = [
        *program,
        "127.0.0.1",
        "-c",
        str(rig.client_cpu),
        "-t",
        "tag_lat",
        "-s",
        "64",
        "-n",
        "500000",
        "-f",
    ]
    lines: list[str] = []

    def has_run() -> bool:
        done = subprocess.run(client, capture_output=True, text=True, check=False)
        lines[:] = done.stdout.splitlines()
        return done.returncode == 0

    until("ucx_perftest's server", has_run)
    server.wait()
    # The second column is the median of half a trip, in microseconds.
    return float(lines[-1].split()[1]) * 2000
