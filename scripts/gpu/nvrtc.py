"""Compiles every kernel with NVRTC to machine code. A warning fails it too.

python3 scripts/gpu/nvrtc.py LIBNVRTC ARCHITECTURE...
"""

import ctypes
import sys
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "host/kernels/src/cuda"


def compile_source(nvrtc: ctypes.CDLL, source: bytes, architecture: str) -> tuple[int, str]:
    """The size of the machine code, which is 0 if there is none, and the compiler's log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None):
        return 0, "NVRTC cannot create a program"
    options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=--warn-on-spills"]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    failed = failed or nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return 0 if failed else size.value, log.value.decode().strip()


def main(library: str, architectures: list[str]) -> bool:
    nvrtc, common, passed = ctypes.CDLL(library), (SOURCES / "common.cuh").read_bytes(), []
    for path in sorted(SOURCES.glob("*.cu")):
        for architecture in architectures:
            source = common + f'#line 1 "{path.name}"\n'.encode() + path.read_bytes()
            size, log = compile_source(nvrtc, source, architecture)
            print(f"{path.name} for {architecture}: {size} bytes", log)
            passed.append(size > 0 and not log)
    return bool(passed) and all(passed)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], sys.argv[2:]))
