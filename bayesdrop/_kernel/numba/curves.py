"""The curves that the kernel averages, and the forms that their terms take."""

CURVES = ("softplus", "softplus_gap", "exp_gap")
FORMS = ("none", "dense", "sparse")


def form_of(n_values: int, n_columns_listed: int) -> str:
    """From the lengths of a layout's `values` and `columns`."""
    return "sparse" if n_columns_listed else "dense" if n_values else "none"
