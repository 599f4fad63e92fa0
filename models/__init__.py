"""Worked models to read and copy. README.md is their index."""

NAMES = (
    "linear",
    "sparse_text",
    "logistic",
    "negative_binomial",
    "ordinal",
    "robust",
    "survival",
    "zero_inflated",
    "varying_intercepts",
    "varying_slopes",
    "categorical_groups",
    "network",
    "spike_and_slab",
)
