"""What the launcher asks of libcuda. It does not import torch."""

import ctypes
import hashlib
import os
import socket


def visible():
    """The machine's numbers for the GPUs that this process sees."""
    present = [str(number) for number in range(int(os.environ.get("SIMULATED_GPUS", "1")))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    return [int(number) for number in chosen if number in present]


class Driver:
    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, index):
        device.contents.value = visible()[index]
        return 0

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = hashlib.sha256(f"{socket.gethostname()} {device.value}".encode()).digest()[:16]
        return 0


def install():
    class Library(ctypes.CDLL):
        def __new__(cls, name, *arguments, **options):
            return Driver() if name == "libcuda.so.1" else super().__new__(cls)

    ctypes.CDLL = Library
