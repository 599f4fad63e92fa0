"""The result of comparing dropout rates by their held-out scores.

If sᵢ is the held-out log density of row i, among n rows, then a rate's score is Σᵢ sᵢ and its
standard error is √n · sd(sᵢ). Two rates are scored on the same rows, so the standard error of
their difference comes from the row-by-row differences, and is usually much smaller.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesdrop._numerics.folds import standard_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIE = 1e-6  # Scores this close, in nats, differ by rounding; the lowest rate then wins.


class RateSelection:
    """Held-out scores of several dropout rates, and the one chosen.

    Returned by `bayesdrop.select_rate` and held in ``GLM.rate_selection``.

    Attributes
    ----------
    rate : float
        The rate with the highest score. A `GLM` keeps rate 0 unless the best beats it by more than
        noise: by one standard error, and by at least 2.
    table : pandas.DataFrame
        One row per rate. ``elpd`` is the held-out log density summed over the rows, and ``se``
        its standard error. ``elpd_diff`` is the difference from the best rate, and ``dse`` the
        standard error of that difference, which is the one to judge a gap by. A `GLM`'s
        table also has the prior's best ``scale`` at each rate, the ``expectation`` that the fits
        used, and which row was ``chosen``.
    group_rate : float
        From `bayesdrop.bambi.select_rate` only: the best rate for the group effects.
    group_rate_selection : RateSelection
        From the same call: the scores of the group rates, each at its own best rate.
    """

    group_rate: float
    group_rate_selection: "RateSelection"

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.rate = float(table.index[_best(table.get("chosen", table["elpd"]).to_numpy(float))])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each rate's score relative to the best, with the difference's standard error.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; a new figure by default.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        import matplotlib.pyplot as plt

        if ax is None:
            _, ax = plt.subplots(layout="constrained")
        table, what = self.table, self._what
        ax.errorbar(
            table.index,
            table["elpd_diff"],
            yerr=table["dse"],
            marker="o",
            capsize=3,
            label="score ± 1 standard error",
        )
        ax.axvline(self.rate, color="0.4", linestyle="--", label=f"chosen {what}, {self.rate:g}")
        ax.set(xlabel=f"dropout {what}", ylabel="held-out log density, relative to the best")
        ax.legend()
        return ax

    def __repr__(self) -> str:
        return (
            f"RateSelection({self.table.index.name}={self.rate:g})\n{self._rounded().to_string()}"
        )

    def _repr_html_(self) -> str:
        return f"<p>Chosen {self._what}: <b>{self.rate:g}</b></p>{self._rounded().to_html()}"

    @property
    def _what(self) -> str:
        return str(self.table.index.name).replace("_", " ")

    def _rounded(self) -> pd.DataFrame:
        return self.table.round(dict.fromkeys(["elpd", "se", "elpd_diff", "dse"], 2))


def compare_rates(
    rates: Sequence[float],
    pointwise: ArrayLike,
    *,
    name: str = "rate",
    counts: np.ndarray | None = None,
    **columns: Any,
) -> RateSelection:
    """Tabulate `pointwise` held-out log densities, (rates, rows), with any further `columns`.

    `counts` are the numbers of equal rows that each density adds up.
    """
    scores = np.asarray(pointwise, dtype=float).reshape(len(rates), -1)
    order = np.argsort(rates)
    totals = scores.sum(axis=1)
    gaps = scores - scores[order[_best(totals[order])]]
    summary = {
        "elpd": totals,
        "se": standard_error(scores, counts),
        "elpd_diff": gaps.sum(axis=1),
        "dse": standard_error(gaps, counts),
    }
    table = pd.DataFrame(summary | columns, index=pd.Index(rates, dtype=float, name=name))
    return RateSelection(table.iloc[order])


def _best(totals: np.ndarray) -> int:
    return int(np.argmax(totals >= np.nanmax(totals) - _TIE))
