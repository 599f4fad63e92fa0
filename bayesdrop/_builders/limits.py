"""Refusing at once a result that cannot fit in memory."""

from math import prod

from bayesdrop._families.family import Shapes
from bayesdrop._regression.model.problem import Problem

MOST_VALUES = 500_000_000  # 4 GB of float64


def check_size(what: str, values: float, cure: str) -> None:
    if values > MOST_VALUES:
        raise ValueError(
            f"{what} would take {values * 8 / 1e9:,.1f} GB; the limit is "
            f"{MOST_VALUES * 8 / 1e9:g} GB. {cure}"
        )


def check_draws(count: int, shapes: Shapes) -> None:
    size = sum(prod(map(len, dims.values())) for dims in shapes.values())
    cure = "Ask for fewer draws, with chains=1."
    check_size(f"{count:,} draws of {size:,} parameters", count * size, cure)


def check_rows(draws: int, rows: int, copies: float) -> None:
    """For predictions and leave-one-out, which hold several arrays of draws × rows."""
    cure = "Thin the draws, as in idata.isel(draw=slice(100)), or predict fewer rows at a time."
    check_size(f"{draws:,} draws for each of {rows:,} rows", copies * draws * rows, cure)


def check_classes(problem: Problem) -> None:
    """Dropout in the categorical family keeps a classes × classes matrix per row and feature."""
    if problem.outputs > 1:
        check_size(
            f"Dropout across {problem.outputs} classes",
            3 * problem.outputs**2 * (problem.design.shape[1] + max(problem.design.rows.sizes)),
            "Fit one binary model for each class, as scikit-learn's OneVsRestClassifier does.",
        )
