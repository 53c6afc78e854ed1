"""The NVIDIA driver's own figures, which owe nothing to Bulkhead's books."""

import ctypes
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from results import require

NON_BLOCKING_STREAM = 1


class Driver:
    def __init__(self, ordinal: int):
        self.library, self.device, self.context = ctypes.CDLL("libcuda.so.1"), c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self.device), ordinal)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), self.device)
        self.call("cuCtxSetCurrent", self.context)

    def call(self, function: str, *arguments: object) -> None:
        code = getattr(self.library, function)(*arguments)
        require(code == 0, f"{function} failed with code {code}")

    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), self.device)
        return name.value.decode()

    def used_bytes(self) -> int:
        """By all processes."""
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return total.value - free.value

    def copy_rates(self, size_bytes: int) -> tuple[float, float]:
        """Bytes a second: read plus written by a copy on the device, and moved from pinned host memory."""
        size, stream, pinned, source, target = c_size_t(size_bytes), c_void_p(), c_void_p(), c_uint64(), c_uint64()
        self.call("cuStreamCreateWithPriority", byref(stream), NON_BLOCKING_STREAM, 0)

        def rate(copy: Callable[[], None], copies: int) -> float:
            seconds = []
            for _ in range(6):
                started = time.perf_counter()
                for _ in range(copies):
                    copy()
                self.call("cuStreamSynchronize", stream)
                seconds.append(time.perf_counter() - started)
            return copies * size_bytes / statistics.median(seconds[1:])

        with ExitStack() as cleanup:
            self.call("cuMemHostAlloc", byref(pinned), size, 0)
            cleanup.callback(self.call, "cuMemFreeHost", pinned)
            for buffer in (source, target):
                self.call("cuMemAlloc_v2", byref(buffer), size)
                cleanup.callback(self.call, "cuMemFree_v2", buffer)
            # Zeros can move faster than real data.
            noise = random.randbytes(1 << 20)
            for start in range(0, size_bytes, len(noise)):
                ctypes.memmove((pinned.value or 0) + start, noise, min(len(noise), size_bytes - start))
            bus = rate(lambda: self.call("cuMemcpyHtoDAsync_v2", source, pinned, size, stream), 1)
            memory = 2 * rate(lambda: self.call("cuMemcpyDtoDAsync_v2", target, source, size, stream), 10)
        return memory, bus
