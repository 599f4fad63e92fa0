"""Every speed benchmark in turn, each in a process of its own."""

import subprocess
import sys

for name in (
    "first_answer",
    "after_fit",
    "kernel",
    "sampling",
    "quadrature",
    "softmax",
    "jax_sampling",
    "normal_model",
    "glm_speed",
    "crossed",
    "growth",
    "repeated_fits",
    "calibration",
):
    print(f"\npython -m benchmarks.{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
