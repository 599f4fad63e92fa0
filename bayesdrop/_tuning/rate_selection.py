"""The result of comparing dropout rates by their held-out scores.

If sᵢ is the held-out log density of row i, among n rows, then a rate's score is Σᵢ sᵢ and its
standard error is √n · sd(sᵢ). Two rates are scored on the same rows, so the standard error of
their difference comes from the row-by-row differences, and is usually much smaller.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.folds import standard_error
from bayesdrop._tuning.rule import Scored

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class RateSelection:
    """Held-out scores of several dropout rates, and the one chosen.

    Returned by `bayesdrop.select_rate` and held in ``GLM.rate_selection``.

    Attributes
    ----------
    rate : float
        The rate that the search's rule picked: the one with the highest score, except that rate 0
        is kept unless another beats it by 1.5.
    table : pandas.DataFrame
        One row per rate. ``elpd`` is the held-out log density summed over the rows, and ``se``
        its standard error. ``elpd_diff`` is the difference from the best rate, and ``dse`` the
        standard error of that difference, which is the one to judge a gap by. A `GLM`'s table
        also has the prior's best ``scale`` at each rate, the ``expectation`` that the fits used,
        and which row was ``chosen``.
    group_rate : float
        From `bayesdrop.bambi.select_rate` only: the best rate for the group effects.
    group_rate_selection : RateSelection
        From the same call: the scores of the group rates, each at its own best rate.
    """

    group_rate: float
    group_rate_selection: "RateSelection"

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.rate = float(table.get("chosen", table["elpd"]).idxmax())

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


def tabulate(block: str | None, path: Sequence[Scored], chosen: Setting) -> RateSelection:
    """The path of a factor's rate, or given None that of the features'."""
    rates = [scored.setting.rate_of(block) for scored in path]
    scores, counts = np.array([scored.by_unit() for scored in path]), path[0].counts
    gaps = scores - scores[np.argmax(np.nan_to_num(scores.sum(axis=1), nan=-np.inf))]
    columns = {
        "elpd": scores.sum(axis=1),
        "se": standard_error(scores, counts),
        "elpd_diff": gaps.sum(axis=1),
        "dse": standard_error(gaps, counts),
        **{name: [scored.notes[name] for scored in path] for name in path[0].notes},
        "chosen": np.equal(rates, chosen.rate_of(block)),
    }
    index = pd.Index(rates, dtype=float, name="rate" if block is None else "group_rate")
    return RateSelection(pd.DataFrame(columns, index))
