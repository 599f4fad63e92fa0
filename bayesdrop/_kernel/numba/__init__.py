"""The compiled kernel: E softplus(h), and the gaps E f(h) − f(μ) of softplus and exp.

For row i, h = μᵢ + N(0, varianceᵢ) + Σⱼ matrix[i, j] · w[j] · (mⱼ/pⱼ − 1), where the mⱼ are
independent and two-point. The same compiled C functions serve NumPy callers and PyTensor graphs.
"""

from bayesdrop._kernel.numba.calls import Layout, Means, evaluate
from bayesdrop._kernel.numba.curves import form_of

__all__ = ["Layout", "Means", "evaluate", "form_of"]
