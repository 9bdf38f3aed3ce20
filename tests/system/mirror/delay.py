"""Carries frames between two network interfaces after a delay, since not every kernel has netem.

Usage: delay.py INTERFACE INTERFACE MILLISECONDS. SIGUSR1 cuts the link, and SIGUSR2 mends it.
"""

import queue
import signal
import socket
import sys
import threading
import time

ETH_P_ALL = 3
SOL_PACKET = 263
# With this header, a frame keeps its offloaded checksum and segmentation. See packet(7).
PACKET_VNET_HDR = 15
FRAME_BYTES_MAX = 1 << 17

is_cut = threading.Event()


def attach(interface: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    port.bind((interface, ETH_P_ALL))
    return port


def carry(source: socket.socket, target: socket.socket, delay: float) -> None:
    frames: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        while True:
            frame, address = source.recvfrom(FRAME_BYTES_MAX)
            if address[2] != socket.PACKET_OUTGOING and not is_cut.is_set():
                frames.put((time.monotonic() + delay, frame))

    def send() -> None:
        while True:
            due, frame = frames.get()
            time.sleep(max(0, due - time.monotonic()))
            target.send(frame)

    for work in (receive, send):
        threading.Thread(target=work, daemon=True).start()


def main() -> None:
    signals = {signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    one, other, delay = attach(sys.argv[1]), attach(sys.argv[2]), int(sys.argv[3]) / 1000
    carry(one, other, delay)
    carry(other, one, delay)
    print("ready", flush=True)
    while True:
        if signal.sigwait(signals) == signal.SIGUSR1:
            is_cut.set()
        else:
            is_cut.clear()


if __name__ == "__main__":
    main()
