"""The values of `expectation`, apart from PyMC so that `GLM` can read them too."""

EXPECTATIONS = ("auto", "exact", "gaussian", "enumerate", "monte_carlo")
