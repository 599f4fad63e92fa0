"""`Setting`: all that a search chooses, as a value apart from any data."""

from dataclasses import dataclass, fields, replace
from math import inf
from numbers import Real
from typing import Any, Self

from bayesdrop._kernel.laws import read_rate
from bayesdrop._numerics.arguments import check_choice


@dataclass(frozen=True, kw_only=True, repr=False)
class Setting:
    """The rates, prior and gain of a regression: what a search chose, and the way to repeat it.

    A fit depends on nothing but its data, its family and its setting. Take one from
    ``GLM.setting`` or an estimator's ``setting_``, and pass it as ``setting=`` to fit the same or
    other rows with no search. ``Setting()`` is rate 0 under the default prior.

    Parameters
    ----------
    rate : float
        The probability of dropping a feature.
    group_rates : dict
        The probability of dropping a group's effect, by factor. It is held as pairs.
    prior : {"normal", "sparse"}
    width : float
        The prior sd of the coefficients, as a multiple of the default or of `prior_scale`.
    sparse_width : float
        The scale of the law from which the sparse prior's variances are fitted, in the same terms.
    own_units : bool
        Whether all the columns share one prior sd as they are given, whatever their spreads.
    prior_scale : float, optional
        As in `GLM`.
    spared_factors : tuple of str
        The factors whose groups hid some effects from the search. As far as a column varies
        between those groups, it keeps rate 0 and the default prior.
    gain : float
        The multiple of the predictor by which to predict, at any rate. Where it is not 1, the
        test stage fits no gain of its own.
    averaged : bool
        Whether the classifier averages two classes' probabilities over the posterior.
    noise : float
        The factor by which folds corrected the normal family's leave-one-out variance.

    Examples
    --------
    >>> import bayesdrop as bd
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> chosen = bd.GLM(X[:200], y[:200]).setting
    >>> bd.GLM(X, y, setting=chosen).setting == chosen
    True
    >>> bd.Setting(rate=0.1, width=0.25)
    Setting(rate=0.1, width=0.25)
    """

    rate: float = 0.0
    group_rates: Any = ()
    prior: str = "normal"
    width: float = 1.0
    sparse_width: float = 1.0
    own_units: bool = False
    prior_scale: float | None = None
    spared_factors: tuple[str, ...] = ()
    gain: float = 1.0
    averaged: bool = True
    noise: float = 1.0

    def __post_init__(self) -> None:
        check_choice("prior", self.prior, ("normal", "sparse"))
        by_factor = {str(k): read_rate(v, "group_rate") for k, v in dict(self.group_rates).items()}
        clean: dict[str, Any] = {
            "rate": read_rate(self.rate),
            "group_rates": tuple(sorted(pair for pair in by_factor.items() if pair[1])),
            "spared_factors": tuple(self.spared_factors),
        }
        for name in ("width", "sparse_width", "gain", "noise", "prior_scale"):
            if (value := getattr(self, name)) is not None or name != "prior_scale":
                clean[name] = read_positive(value, name)
        vars(self).update(clean)

    def rate_of(self, factor: str | None) -> float:
        """The rate of a factor's effects, or given None that of the features."""
        return self.rate if factor is None else dict(self.group_rates).get(factor, 0.0)

    def with_rate(self, factor: str | None, rate: float) -> Self:
        """A copy with another rate for a factor's effects, or given None for the features."""
        if factor is None:
            return replace(self, rate=rate)
        return replace(self, group_rates=dict(self.group_rates) | {factor: rate})

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Setting({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


def read_positive(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)
