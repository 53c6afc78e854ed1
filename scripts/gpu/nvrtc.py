"""Compiles the kernels to PTX with NVRTC. A warning fails it too.

python3 scripts/gpu/nvrtc.py LIBNVRTC OUTPUT_FOLDER
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "host/cuda/kernels"
BITS = {"bf16": 16, "f16": 16, "f32": 32, "q8": 8, "q6": 6, "q5": 5, "q4": 4, "q5_offset": 5, "q4_offset": 4}
# The name of each module, its source file, and its own options.
MODULES: list[tuple[str, str, list[str]]] = [
    *((name, f"{name}.cu", []) for name in ["adapters", "attention", "experts", "recurrent", "rows", "sampling"]),
    *((f"matrix_{name}", "matrix.cu", [f"-DFORMAT={name}", f"-DWEIGHT_BITS={bits}"]) for name, bits in BITS.items()),
]


def compile_to_ptx(nvrtc: ctypes.CDLL, source: Path, options: list[str]) -> str:
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None):
        sys.exit("NVRTC cannot create a program")
    options = ["--gpu-architecture=compute_80", "--std=c++17", "-default-device", f"--include-path={SOURCES}", *options]
    arguments = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), arguments)

    def fetch(what: str) -> str:
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, text)
        return text.value.decode()

    log = fetch("ProgramLog").strip()
    if failed or log:
        sys.exit(f"{source.name} with {' '.join(options[4:])}:\n{log}")
    return fetch("PTX")


def without_noise(ptx: str) -> str:
    """Drops comments and blank lines, which are a third of the text that the binary embeds."""
    lines = (" ".join(line.partition("//")[0].split()) for line in ptx.splitlines())
    return "".join(f"{line}\n" for line in lines if line)


def main(library: str, folder: Path) -> None:
    nvrtc = ctypes.CDLL(library)
    with ThreadPoolExecutor() as pool:
        texts = pool.map(lambda module: compile_to_ptx(nvrtc, SOURCES / module[1], module[2]), MODULES)
        for (name, _, _), text in zip(MODULES, texts, strict=True):
            (folder / f"{name}.ptx").write_text(without_noise(text))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
