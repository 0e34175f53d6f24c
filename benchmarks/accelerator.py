"""On a GPU or TPU: the parity tests, and then jqnn's speed beside bfloat16 JAX.

It needs the `test` extra and JAX's own extra for the device.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_TESTS = ("oracles", "numerics", "kernels", "core", "ops")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to speed.py.")
    _, others = parser.parse_known_args()
    # Asked in a process of its own, since JAX would keep most of the device's memory.
    probe = "import jax; device = jax.devices()[0]; print(device.platform, device.device_kind)"
    device = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
    if device.startswith("cpu"):
        sys.exit('JAX finds only a CPU. For an NVIDIA GPU, run: pip install "jax[cuda13]"')
    print(f"On {device}", flush=True)
    tests = [sys.executable, "-m", "pytest", *(f"tests/{name}" for name in _TESTS)]
    speed = [sys.executable, "benchmarks/speed.py", "--engines", "jqnn", "float JAX"]
    speed += ["--cores", str(len(os.sched_getaffinity(0))), *others]
    sys.exit(max(abs(subprocess.call(command, cwd=ROOT)) for command in (tests, speed)))


if __name__ == "__main__":
    main()
