"""The NVIDIA driver's own figures, which owe nothing to Bulkhead's books."""

import ctypes

from server import Failure

# CUdevice_attribute
MEMORY_CLOCK_KHZ = 36
MEMORY_BUS_BITS = 37


class Driver:
    def __init__(self, ordinal: int):
        self.library, self.device, self.context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(self.device), ordinal)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), self.device)

    def call(self, function: str, *arguments: object) -> None:
        if code := getattr(self.library, function)(*arguments):
            raise Failure(f"{function} failed with code {code}")

    def used_bytes(self) -> int:
        """By all processes."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuCtxSetCurrent", self.context)
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return total.value - free.value

    def bytes_per_second(self) -> float:
        """The memory's peak bandwidth, at two transfers a cycle."""
        clock_khz, bus_bits = ctypes.c_int(), ctypes.c_int()
        self.call("cuDeviceGetAttribute", ctypes.byref(clock_khz), MEMORY_CLOCK_KHZ, self.device)
        self.call("cuDeviceGetAttribute", ctypes.byref(bus_bits), MEMORY_BUS_BITS, self.device)
        return 2 * clock_khz.value * 1e3 * bus_bits.value / 8
