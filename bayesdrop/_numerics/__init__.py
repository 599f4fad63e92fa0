"""Arrays in, arrays out: mask laws, expectation kernels and fitting. No PyMC."""
