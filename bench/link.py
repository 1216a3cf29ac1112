"""A cable with a delay and a speed, between the network namespaces of two processes.

    link.py PID PID MILLISECONDS GIGABITS

Each end is a TUN device named `cable`. It ends when its standard input does.
"""

import contextlib
import fcntl
import os
import queue
import struct
import subprocess
import sys
import threading
import time

TUNSETIFF, BARE_PACKETS = 0x400454CA, 0x1001
MTU = 65_000


def plug(pid: str) -> int:
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH", b"cable", BARE_PACKETS))
    settings = ["mtu", str(MTU), "txqueuelen", "4000", "netns", pid]
    subprocess.run(["ip", "link", "set", "cable", *settings], check=True)
    return end


def carry(source: int, target: int, delay: float, bytes_a_second: float) -> None:
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        while True:
            due, packet = packets.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            # An end that is not up yet drops the packet.
            with contextlib.suppress(OSError):
                os.write(target, packet)

    threading.Thread(target=deliver, daemon=True).start()
    sent = 0.0
    while packet := os.read(source, MTU):
        sent = max(sent, time.monotonic()) + len(packet) / bytes_a_second
        packets.put((sent + delay, packet))


if __name__ == "__main__":
    ends = [plug(pid) for pid in sys.argv[1:3]]
    for pair in ends, ends[::-1]:
        job = *pair, float(sys.argv[3]) / 1e3, float(sys.argv[4]) * 1e9 / 8
        threading.Thread(target=carry, args=job, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)
