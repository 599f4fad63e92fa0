"""The one rule by which every search picks its winner.

The winner has the highest held-out log density plus log hyperprior. The hyperprior favours the
plain model, so that a score which is flat, or ahead by no more than chance, leaves it alone.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isnan, log2
from typing import Any

from numpy.typing import NDArray
from scipy import optimize

from bayesdrop._regression.model.setting import Setting

DEPARTURE = 1.5  # nats, for each rate above 0, another kind of prior, a gain, and using the mode
_NARROWING = 0.2  # nats, for each halving of the prior's sd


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


def with_gain(setting: Setting, total: Callable[[float], float], calibrate: Any) -> Setting:
    """With the gain that the rule picks, given the score at each; True rules out having none."""
    plain = replace(setting, gain=1.0)
    if not calibrate:
        return plain
    found = optimize.minimize_scalar(lambda x: x**2 / 2 - total(2**x), bounds=(-7, 7))
    pays = calibrate != "auto" or -found.fun - DEPARTURE > total(1.0)
    return replace(setting, gain=2**found.x) if pays else plain
