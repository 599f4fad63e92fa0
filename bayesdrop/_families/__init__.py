"""What is this likelihood? One `Family` for each, in the module of its name."""

from importlib import import_module

from bayesdrop._families.family import FAMILIES

for _name in (
    "normal",
    "bernoulli",
    "binomial",
    "poisson",
    "negative_binomial",
    "gamma",
    "exponential",
    "ordinal",
    "categorical",
    "student_t",
    "probit",
    "beta",
    "zero_inflated_poisson",
):
    FAMILIES[_name] = import_module(f"{__name__}.{_name}").FAMILY
