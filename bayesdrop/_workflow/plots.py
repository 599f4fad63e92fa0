"""Plots that compare fits. Labels are drawn as typed, never as mathematics."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

_MOST_NAMED_PATHS = 10


def plot_posteriors(
    fits: Mapping[str, xr.DataTree], var_names: Sequence[str] | None = None, **kwargs: Any
) -> Any:
    """Overlay the marginal posteriors of several fits, with a panel for each parameter.

    Parameters
    ----------
    fits : dict of xarray.DataTree
        Results by label, such as one for each method or rate.
    var_names : list of str, optional
        By default, the variables that all the fits have.
    **kwargs
        Passed to `az.plot_dist`; ``coords`` picks elements.

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``show`` and ``savefig`` methods display and save the figure.

    Raises
    ------
    TypeError
        If `fits` is not a dict of results, or is empty.

    See Also
    --------
    plot_paths : A regression's coefficients as the rate changes.

    Examples
    --------
    >>> import bayesdrop as bd
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> fits = {f"rate {rate}": bd.GLM(X, y, rate=rate).fit() for rate in (0, 0.5)}
    >>> plots = bd.plot_posteriors(fits, ["w"], coords={"feature": ["bmi", "s1"]})
    """
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("`fits` must map labels to results, as in {'NUTS': idata}.")
    first, *others = (fit["posterior"] for fit in fits.values())
    shared = [str(name) for name in first.data_vars if all(name in other for other in others)]
    hidden = dict.fromkeys(["credible_interval", "point_estimate", "point_estimate_text"], False)
    options = {"backend": "matplotlib", **kwargs, "visuals": hidden | kwargs.get("visuals", {})}
    # Left to itself, ArviZ shows a cumulative distribution where draws are few.
    if all(first[name].dtype.kind == "f" for name in shared):
        options.setdefault("kind", "kde")
    with _text_as_typed():
        plots = az.plot_dist(dict(fits), var_names=var_names or shared, **options)
        plots.add_legend("model", title="")
    if plots.backend == "matplotlib":
        figure = plots.viz["figure"].item()
        label = "posterior density" if options.get("kind") == "kde" else "posterior"
        figure.supylabel(label, fontsize="medium")
        for ax in figure.axes:  # A small coefficient's long numbers would collide.
            ax.locator_params(axis="x", nbins=4)
        if figure.get_layout_engine() is None:
            figure.set_layout_engine("constrained")
    return plots


def draw_paths(
    names: Sequence[str],
    by_rate: tuple[np.ndarray, np.ndarray],
    by_penalty: tuple[np.ndarray, np.ndarray],
    axes: Any = None,
) -> Any:
    """Two panels of coefficients, (settings, features), each against its settings."""
    if axes is None:
        _, axes = plt.subplots(1, 2, sharey=True, figsize=(10, 4), layout="constrained")
    named = np.argsort(-np.abs(by_rate[1]).max(axis=0))[:_MOST_NAMED_PATHS]
    others = np.setdiff1d(np.arange(len(names)), named)
    for ax, (settings, paths) in zip(axes, (by_rate, by_penalty), strict=True):
        if others.size:
            ax.plot(settings, paths[:, others], color="0.8", linewidth=0.6)
        lines = ax.plot(settings, paths[:, named])
        ax.axhline(0, color="0.3", linewidth=0.6)
    axes[0].set(title="Dropout", xlabel="dropout rate", ylabel="coefficient × its feature's scale")
    axes[1].set(title="Ridge", xlabel="penalty on scaled features", xscale="log")
    with _text_as_typed():
        labels = [str(names[j]) for j in named]
        axes[1].legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5))
    return axes


def draw_trade(trade: pd.DataFrame, ax: Any = None) -> Any:
    """The table of `compute_trade`, which the axes keep."""
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    rates = trade.index.to_numpy()
    for kind, marker in {"new": "o", "seen": "s"}.items():
        error, band = trade[kind].to_numpy(), trade[f"{kind}_dse"].to_numpy()
        [line] = ax.plot(rates, error, marker=marker, label=f"{kind} groups")
        ax.fill_between(rates, error - band, error + band, color=line.get_color(), alpha=0.2, lw=0)
    ax.set_xscale("function", functions=(partial(_signed_power, 0.5), partial(_signed_power, 2)))
    ax.set_xticks(rates, [f"{rate:g}" for rate in rates], rotation=45)
    ax.set(xlabel="dropout rate", ylabel="mean squared error of held-out rows")
    ax.set_ylim(bottom=0)
    ax.legend()
    ax.trade = trade
    return ax


def _signed_power(power: float, x: np.ndarray) -> np.ndarray:
    return np.sign(x) * np.abs(x) ** power


@contextmanager
def _text_as_typed() -> Iterator[None]:
    # Not `rc_context`, which would also undo the interactive mode that a notebook's first figure
    # turns on, and so hide every later figure.
    before = plt.rcParams["text.parse_math"]
    plt.rcParams["text.parse_math"] = False
    try:
        yield
    finally:
        plt.rcParams["text.parse_math"] = before
