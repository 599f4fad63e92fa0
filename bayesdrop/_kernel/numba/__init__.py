"""The compiled kernel: E softplus(h), and the gaps E f(h) − f(μ) of softplus and exp.

For row i, h = μᵢ + N(0, varianceᵢ) + Σⱼ matrix[i, j] · w[j] · (mⱼ/pⱼ − 1), where the mⱼ are
independent and two-point. One compiled C function serves NumPy callers and PyTensor graphs.
"""

from bayesdrop._kernel.numba.calls import Layout, Means, evaluate
from bayesdrop._kernel.numba.curves import CURVES

__all__ = ["CURVES", "Layout", "Means", "evaluate"]
