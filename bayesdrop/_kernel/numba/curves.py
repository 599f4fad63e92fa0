"""The curves that the kernel averages, by the numbers that its callers pass."""

CURVES = {"softplus": 0, "softplus_gap": 1, "exp_gap": 2}
