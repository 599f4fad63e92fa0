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
    "nested_groups",
    "item_response",
    "factor_analysis",
    "matrix_factorisation",
    "autoregression",
    "network",
    "spike_and_slab",
)
