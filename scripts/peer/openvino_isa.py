#!/usr/bin/env python3
"""Print the instruction sets that OpenVINO uses under the caps in the environment.

usage: ONEDNN_VERBOSE=1 openvino_isa.py
needs: pip install openvino

oneDNN names its instruction set when it first runs a kernel, so this runs a small product. The capabilities come from
OpenVINO's own view of the CPU.
"""

import numpy as np
import openvino
from openvino import opset13 as ops


def main() -> None:
    core, inputs = openvino.Core(), [ops.parameter([64, 64], np.float32) for _ in range(2)]
    product = core.compile_model(openvino.Model([ops.matmul(*inputs, False, False)], inputs), "CPU")
    product([np.ones((64, 64), np.float32)] * 2)
    print("capabilities:", *core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"))


if __name__ == "__main__":
    main()
