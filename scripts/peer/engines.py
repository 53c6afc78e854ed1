"""Installs and starts the inference engines that Bulkhead takes turns with, on a chosen instruction set."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import t5_work
from peers import HERE, THREADS, WORK, hub_id, python, pytorch_python, run

# Takes names of work, and returns the tokens per second of each.
Measure = Callable[[list[str]], dict[str, float]]

LLAMA_AVX2_OPTIONS = ["SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"]
# OpenVINO's own kernels and oneDNN's have a cap each.
OPENVINO_AVX2 = {"OV_CPU_MAX_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
CTRANSLATE2_AVX2 = {"CT2_FORCE_CPU_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
# What the libraries log when their best instruction set is AVX2, without VNNI.
ONEDNN_IS_AVX2, MKL_IS_AVX2 = ",isa:Intel AVX2\n", "AVX2) enabled processors"


@dataclass
class Engine:
    name: str
    version: str
    measure: Measure


@contextmanager
def llama_cpp(isa: str, model: Path) -> Iterator[Engine]:
    with benchmark("llama_cpp_bench.py", model, llama_cpp_env(isa == "avx2")) as (about, measure):
        features = about["features"]
        if isa == "avx2":
            require_avx2("llama.cpp", "AVX2 = 1" in features and not re.search("AVX512|VNNI|AMX", features), features)
        yield Engine("llama.cpp", f"from llama-cpp-python {about['version']}", measure)


@contextmanager
def openvino(isa: str, size: str) -> Iterator[Engine]:
    python("openvino-genai")
    export = ["export", "openvino", "--model", hub_id(size), "--weight-format=int8"]
    model = cached(f"{size}-openvino", lambda target: run(converter("optimum-cli"), *export, target))
    env = OPENVINO_AVX2 if isa == "avx2" else {}
    if isa == "avx2":
        log = verbose_log("openvino_isa.py", [], env)
        # OpenVINO offers Winograd convolutions wherever it sees AVX-512.
        require_avx2("OpenVINO", ONEDNN_IS_AVX2 in log and not re.search("capabilities:.*(WINOGRAD|BF16)", log), log)
    with benchmark("openvino_bench.py", model, env) as (about, measure):
        yield Engine("OpenVINO GenAI", about["version"], measure)


@contextmanager
def ctranslate2(isa: str) -> Iterator[Engine]:
    python("ctranslate2")
    flags = ["--model", t5_work.MODEL, "--quantization=int8", "--output_dir"]
    model = cached("t5-ctranslate2", lambda target: run(converter("ct2-transformers-converter"), *flags, target))
    # Its own kernels use AVX-512 only when they are told to.
    env = {"CT2_FORCE_CPU_ISA": "AVX512"} if isa.startswith("avx512") else {}
    if isa == "avx2":
        env = CTRANSLATE2_AVX2
        log = verbose_log("ctranslate2_bench.py", [model, THREADS], env, "encode")
        # It multiplies with MKL on Intel's CPUs, and with oneDNN on others.
        is_library_capped = ONEDNN_IS_AVX2 in log or MKL_IS_AVX2 in log
        require_avx2("CTranslate2", "Selected ISA: AVX2" in log and is_library_capped, log)
    with benchmark("ctranslate2_bench.py", model, env) as (about, measure):
        yield Engine("CTranslate2", about["version"], measure)


def gguf(size: str, kind: str = "BF16") -> Path:
    def make(target: Path) -> None:
        if kind == "BF16":
            run(python("gguf", "huggingface_hub", "numpy"), HERE / "make_gguf.py", hub_id(size), target)
        else:
            run(python(), HERE / "quantize.py", gguf(size), target, kind, env=llama_cpp_env(is_avx2=False))

    return cached(f"{size}.gguf" if kind == "BF16" else f"{size}-{kind}.gguf", make)


def llama_cpp_env(is_avx2: bool) -> dict[str, str]:
    """The environment in which Python imports llama.cpp, compiled either for AVX2 alone or for this CPU."""

    def download(target: Path) -> None:
        flags = ["--no-deps", "--no-build-isolation", "--no-binary=llama-cpp-python"]
        pip("download", *flags, "--dest", target, "llama-cpp-python")
        run("tar", "xf", *target.glob("*.tar.gz"), "--directory", target, "--strip-components=1")

    def build(target: Path) -> None:
        python("scikit-build-core", "cmake", "ninja", "diskcache", "jinja2", "numpy", "typing-extensions")
        options = ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={HERE / 'library-only.cmake'}"]
        options.append(f"-DGGML_NATIVE={'OFF' if is_avx2 else 'ON'}")
        options += [f"-DGGML_{name}=ON" for name in LLAMA_AVX2_OPTIONS if is_avx2]
        # The two builds share a source and a build folder, so that the second compiles only the CPU's kernels.
        flags = ["--no-deps", "--no-build-isolation", "--config-settings=build-dir=build"]
        pip("install", *flags, "--target", target, cached("llama-source", download), CMAKE_ARGS=" ".join(options))

    def pip(*args: object, **env: str) -> None:
        run(python(), "-m", "pip", *args, env=env | {"PATH": f"{WORK / 'bin'}:{os.environ['PATH']}"})

    return {"PYTHONPATH": str(cached("llama-avx2" if is_avx2 else "llama-native", build))}


def converter(program: str) -> Path:
    """The converters have an environment of their own, since optimum-intel needs an older `transformers`."""
    return pytorch_python("converters", "optimum-intel", "ctranslate2").parent / program


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder in WORK, which gets its name only once it is complete."""
    path, partial = WORK / name, WORK / f"{name}.partial"
    if not path.exists():
        shutil.rmtree(partial, ignore_errors=True)
        make(partial)
        partial.rename(path)
    return path


@contextmanager
def benchmark(script: str, model: Path, env: dict[str, str]) -> Iterator[tuple[dict[str, str], Measure]]:
    """Start a peer's benchmark, which speaks as worker.py says. Yield what it says of the peer, and its measuring."""
    command, log_path = [str(python()), str(HERE / script), str(model), str(THREADS)], WORK / f"{script}.log"
    print("+", *(f"{name}={value}" for name, value in env.items()), *command, file=sys.stderr)
    pipe = subprocess.PIPE
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=os.environ | env, stdin=pipe, stdout=pipe, stderr=log, text=True) as process,
    ):

        def answer() -> Any:
            assert process.stdout
            return json.loads(process.stdout.readline() or sys.exit(f"{script} ended; see {log_path}"))

        def measure(works: list[str]) -> dict[str, float]:
            print(*works, file=process.stdin, flush=True)
            return answer()

        yield answer(), measure


def verbose_log(script: str, args: list[object], env: dict[str, str], work: str = "") -> str:
    """All that one of these scripts prints, with the libraries naming their instruction sets."""
    words = [str(python()), str(HERE / script), *map(str, args)]
    env = os.environ | env | {"ONEDNN_VERBOSE": "1", "MKL_VERBOSE": "1", "CT2_VERBOSE": "1"}
    done = subprocess.run(words, check=False, env=env, input=work, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stderr[-4000:]}\n{script} failed")
    return done.stderr + done.stdout


def require_avx2(peer: str, is_restricted: bool, log: str) -> None:
    if not is_restricted:
        sys.exit(f"{log[:4000]}\n{peer} is not restricted to AVX2, so its figures would not belong in that table")
