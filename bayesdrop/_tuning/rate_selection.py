"""The result of comparing dropout rates by their held-out scores.

If sᵢ is the held-out log density of row i, among n rows, then a rate's score is Σᵢ sᵢ and its
standard error is √n · sd(sᵢ). Two rates are scored on the same rows, so the standard error of
their difference comes from the row-by-row differences, and is usually much smaller.
"""

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bayesdrop._tuning.folds import standard_error
from bayesdrop._tuning.rule import Scored, gap_error, leader

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class RateSelection:
    """Held-out scores of several dropout rates, and the one chosen.

    Returned by `bayesdrop.select_rate` and held in ``GLM.rate_selection``. Printing and
    plotting show every search that was run, one for each grid.

    Attributes
    ----------
    rate : float or dict
        The lowest rate whose score is within the search's `caution` standard errors of the
        highest. For several named grids, a dict of such rates.
    table : pandas.DataFrame
        One row per rate. ``elpd`` is the held-out log density summed over the rows, and ``se``
        its standard error. ``elpd_diff`` is the difference from the best rate, and ``dse`` the
        standard error of that difference, which is the one to judge a gap by. A `GLM`'s table
        also has the prior's best ``scale`` at each rate, the ``expectation`` that the fits used,
        and which row was ``chosen``.
    searches : dict of RateSelection
        Each search alone, by the name of its grid. `table` is that of the first.
    rates : dict
        From either ``select_rate``: the winner's rate for each node or term, under the name that
        it was given in `rates`. They are a builder's by argument.
    model : pm.Model, builder or bambi.Model
        From either ``select_rate``: the model at those rates, or Bambi's as it was given.
    idata : xarray.DataTree
        From either ``select_rate``: the winner's fit to all the rows, with the search's options.
        Unless the search has made it, it is fitted when first read.
    group_rate : float
        From `bayesdrop.bambi.select_rate` only: the best rate for the group effects.
    group_rate_selection : RateSelection
        From the same call: the scores of the group rates.
    """

    group_rate: float
    group_rate_selection: "RateSelection"
    _searches: Mapping[str, "RateSelection"] = {}

    def __init__(self, table: pd.DataFrame, rate: float | None = None) -> None:
        self.table = table
        self.rate: Any = (
            float(table.get("chosen", table["elpd"]).idxmax()) if rate is None else rate
        )

    @classmethod
    def of(cls, searches: Mapping[str | None, "RateSelection"]) -> Self:
        """Several searches as one, led by the first."""
        first = next(iter(searches.values()))
        joined = cls(first.table, first.rate)
        joined._searches = {name or "rate": each for name, each in searches.items()}
        return joined

    @property
    def searches(self) -> dict[str, "RateSelection"]:
        """Each search alone, by the name of its grid."""
        return dict(self._searches) or {str(self.table.index.name): self}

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
        for name, search in (shown := self._shown()).items():
            table, chosen = search.table, f"chosen {label_of(name, search.rate)}"
            label = "score" if len(shown) == 1 else f"by {_words(name)},"
            bars = ax.errorbar(
                table.index,
                table["elpd_diff"],
                yerr=table["dse"],
                marker="o",
                capsize=3,
                label=f"{label} ± 1 standard error",
            )
            style: Any = {"color": bars.lines[0].get_color(), "linewidth": 1.5, "label": chosen}
            # Each has its own phase, so that equal choices do not hide each other.
            phase = 5 * list(shown).index(name)
            ax.axvline(search.rate, linestyle=(phase, (3, 5 * len(shown) - 3)), **style)
        what = _words(next(iter(shown)) if len(shown) == 1 else None)
        ax.set_xlabel(f"dropout {what}", parse_math=False)
        ax.set_ylabel("held-out log density, relative to the best")
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
        return ax

    def __repr__(self) -> str:
        rates = ", ".join(f"{name}={each.rate:g}" for name, each in self.searches.items())
        tables = (each._rounded(name).to_string() for name, each in self._shown().items())
        return f"RateSelection({rates})\n" + "\n\n".join(tables)

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>Chosen {escape(_words(name))}: <b>{each.rate:g}</b></p>"
            + each._rounded(name).to_html()
            for name, each in self._shown().items()
        )

    def _shown(self) -> dict[str, "RateSelection"]:
        """A grid of one rate is no search, unless all are such."""
        return {k: v for k, v in self.searches.items() if len(v.table) > 1} or self.searches

    def _rounded(self, name: str) -> pd.DataFrame:
        rounded = self.table.round(dict.fromkeys(["elpd", "se", "elpd_diff", "dse", "mcse"], 2))
        return rounded.rename_axis(column_of(name))


def column_of(block: str | None) -> str:
    """What a table calls the rate of a block."""
    name = block or "rate"
    return (
        name if name in ("rate", "group_rate") or name.startswith("rate of ") else f"rate of {name}"
    )


def label_of(block: str | None, rate: float) -> str:
    """As in "rate 0.1", "group rate 0.1" and "rate 0.1 of w"."""
    return _words(block).replace("rate", f"rate {rate:.15g}", 1)


def _words(block: str | None) -> str:
    return "group rate" if block == "group_rate" else column_of(block)


def tabulate(block: str | None, path: Sequence[Scored]) -> pd.DataFrame:
    """The path of a factor's rate, or given None that of the features'."""
    rates = [scored.setting.rate_of(block) for scored in path]
    scores, counts = np.array([scored.by_unit() for scored in path]), path[0].counts
    top = leader(path)
    columns = {
        "elpd": scores.sum(axis=1),
        "se": standard_error(scores, counts),
        "elpd_diff": (scores - top.by_unit()).sum(axis=1),
        "dse": [gap_error(scored, top) for scored in path],
        **{name: [scored.notes[name] for scored in path] for name in path[0].notes},
    }
    index = pd.Index(rates, dtype=float, name="rate" if block is None else "group_rate")
    return pd.DataFrame(columns, index)
