"""The one rule by which every search picks its setting.

The *best* setting has the highest held-out log density plus log hyperprior. Of the settings whose
density is within `caution` standard errors of the highest, the search takes the one nearest to the
plain model: first by its rate, and then by its hyperprior.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import hypot, inf, isnan, log2
from numbers import Real
from typing import Any

from numpy.typing import NDArray
from scipy import optimize

from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.folds import standard_error

DEPARTURE = 1.5  # nats, for each rate above 0, another kind of prior, a gain, and using the mode
CLEARLY = 2.0  # standard errors by which rate 0 trails, if dropout clearly helped
_NARROWING = 0.05  # nats for each halving of the prior's sd, which ends a climb on a flat score


def log_hyperprior(setting: Setting) -> float:
    others = setting.prior == "sparse", setting.own_units, setting.gain != 1, not setting.averaged
    cost = DEPARTURE * ((setting.rate > 0) + len(setting.group_rates) + sum(others))
    # Classes that are separable by luck would widen the prior, or raise the gain, without end.
    doublings = log2(setting.width)
    cost += doublings**2 / 2 if doublings > 0 else -_NARROWING * doublings
    cost += _NARROWING * abs(log2(setting.sparse_width))
    return -cost - log2(setting.gain) ** 2 / 2


@dataclass(frozen=True, eq=False)
class Scored:
    """A setting, with the held-out log density that a scorer found for it."""

    setting: Setting
    total: float
    by_unit: Callable[[], NDArray]  # the parts of that total, by row or by group
    counts: NDArray | None = None  # how many equal rows each part adds up
    notes: dict[str, Any] = field(default_factory=dict)  # further columns of its row in a table
    fits: Any = None  # from which the same scorer can start on a setting nearby
    converged: bool = True
    credit: float = 0.0  # what makes the total comparable with another scorer's
    mcse: float = 0.0  # the total's Monte Carlo error
    # Whether its predictive intervals would be too narrow, which a total at the best σ cannot show.
    is_overconfident: Callable[[], bool] = bool

    @cached_property
    def value(self) -> float:
        return self.total + self.credit + log_hyperprior(self.setting)


def winner(tried: Iterable[Scored]) -> Scored:
    """Of values that differ by rounding alone, the first."""
    best, *others = tried
    for other in others:
        if other.value > best.value + 1e-6 or isnan(best.value):
            best = other
    return best


def read_caution(caution: Any, default: float) -> float:
    if caution is None:
        return default
    if isinstance(caution, bool) or not isinstance(caution, Real) or not 0 <= float(caution) < inf:
        raise ValueError(
            f"`caution` must be a number of standard errors, 0 or more; got {caution!r}."
        )
    return float(caution)


def leader(tried: Iterable[Scored]) -> Scored:
    """By the held-out density alone."""
    return max(tried, key=lambda each: -inf if isnan(each.total) else each.total + each.credit)


def gap_error(scored: Scored, other: Scored) -> float:
    """The standard error of the difference between their totals."""
    if scored is other:
        return 0.0
    paired = standard_error(other.by_unit() - scored.by_unit(), other.counts)
    return hypot(paired, scored.mcse, other.mcse)


def shortfall(scored: Scored, top: Scored) -> float:
    """In held-out log density."""
    return top.total + top.credit - scored.total - scored.credit


def is_within(scored: Scored, top: Scored, errors: float) -> bool:
    gap = shortfall(scored, top)
    return gap <= 0 or (errors > 0 and gap <= errors * gap_error(scored, top))


def cautious(path: Sequence[Scored], block: str | None, caution: float) -> Scored:
    """The rule's choice among settings that differ in one block's rate."""
    best, top = winner(path), leader(path)
    lower = [each for each in path if each.setting.rate_of(block) < best.setting.rate_of(block)]
    lower.sort(key=lambda each: each.setting.rate_of(block))
    return next((each for each in lower if is_within(each, top, caution)), best)


def with_gain(setting: Setting, total: Callable[[float], float], calibrate: Any) -> Setting:
    """With the gain that the rule picks, given the score at each; True rules out having none."""
    plain = replace(setting, gain=1.0)
    if not calibrate:
        return plain
    found = optimize.minimize_scalar(lambda x: x**2 / 2 - total(2**x), bounds=(-7, 7))
    pays = calibrate != "auto" or -found.fun - DEPARTURE > total(1.0)
    return replace(setting, gain=2**found.x) if pays else plain
