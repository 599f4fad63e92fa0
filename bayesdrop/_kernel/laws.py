"""The laws that a mask m can follow. Its mean is p = 1 − rate, so that m/p has mean 1.

A law's `quantile` allows sampled masks, and its `variance` the Gaussian approximation and the exact
expectation of a normal likelihood. Other exact forms need `two_point` or `normal`, the two laws
whose characteristic functions the compiled kernel holds. `distribution` allows `learn_masks`.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import special
from scipy.stats import qmc

from bayesdrop.exceptions import UnsupportedModelError


class MaskLaw(ABC):
    """All that is known of one law. Whatever needs more than a law gives must refuse it.

    The quantiles serve sampled masks. The variance serves the Gaussian approximation, and the
    exact expectation of a normal likelihood.
    """

    name: str
    # The two laws that the compiled kernels integrate. Only zeros and ones can be enumerated.
    two_point = normal = False

    @abstractmethod
    def quantile(self, uniform: Any, rate: Any, xp: Any = special) -> Any:
        """The mask m at a uniform variable's value. `xp` is SciPy's `special`, or PyTensor."""

    @abstractmethod
    def variance(self, rate: Any) -> Any:
        """The variance of m/p."""

    def characteristic(self, t: Any, rate: Any, xp: Any = np) -> Any:
        """E exp(it(m/p − 1)). A complex t gives the moment generating function too."""
        raise UnsupportedModelError(f"noise={self.name!r} has no characteristic function.")

    def distribution(self, pm: Any, rate: Any, size: Any) -> Any:
        """The mask as an ordinary PyMC distribution, which data can teach."""
        raise UnsupportedModelError(f"noise={self.name!r} has no density for data to act on.")


class Bernoulli(MaskLaw):
    """0 with probability `rate`, and otherwise 1."""

    name, two_point = "bernoulli", True

    def quantile(self, uniform: Any, rate: Any, xp: Any = special) -> Any:
        return (uniform >= rate).astype(uniform.dtype)

    def variance(self, rate: Any) -> Any:
        return rate / (1 - rate)

    def characteristic(self, t: Any, rate: Any, xp: Any = np) -> Any:
        return rate * xp.exp(-1j * t) + (1 - rate) * xp.exp(1j * t * rate / (1 - rate))

    def cumulant_series(self, rates: np.ndarray, count: int) -> np.ndarray:
        """The first Taylor coefficients of log E exp(s(m − p)): (count, *rates.shape)."""
        # The recurrence cancels least for the rarer outcome, and the other only flips odd orders.
        rarer, series = np.minimum(rates, 1 - rates), np.zeros((count, *rates.shape))
        moments = np.multiply.outer(1 / special.factorial(np.arange(count)), rarer)
        for k in range(1, count):
            lower = np.tensordot(np.arange(1, k), series[1:k] * moments[k - 1 : 0 : -1], 1)
            series[k] = moments[k] - lower / k
        series[1], series[3::2] = 0.0, series[3::2] * np.where(rarer == rates, -1, 1)
        return series

    def distribution(self, pm: Any, rate: Any, size: Any) -> Any:
        return pm.Bernoulli.dist(1 - rate, size=size)


class Gaussian(MaskLaw):
    """Normal, with the mean and variance of the Bernoulli mask."""

    name, normal = "gaussian", True

    def quantile(self, uniform: Any, rate: Any, xp: Any = special) -> Any:
        return 1 - rate + (2 * rate * (1 - rate)) ** 0.5 * xp.erfinv(2 * uniform - 1)

    def variance(self, rate: Any) -> Any:
        return rate / (1 - rate)

    def characteristic(self, t: Any, rate: Any, xp: Any = np) -> Any:
        return xp.exp(-self.variance(rate) * t**2 / 2)

    def distribution(self, pm: Any, rate: Any, size: Any) -> Any:
        # At rate 0 the noise has no density, so an unused normal of sd 1 takes its place.
        return pm.Normal.dist(1 - rate, pm.math.sqrt(rate * (1 - rate) + (rate <= 0)), size=size)


MASK_LAWS: dict[str, MaskLaw] = {law.name: law for law in (Bernoulli(), Gaussian())}


def check_rate(rate: Any, name: str = "rate") -> np.ndarray:
    """Return `rate` as floats, or say why it is no dropout rate."""
    rule = f"`{name}` is the probability of dropping and must be a number in [0, 1)"
    values = np.asarray(rate)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{rule}; got {rate!r}.")
    values = values.astype(float)
    bad = values[~((values >= 0) & (values < 1))]
    if bad.size:
        raise ValueError(f"{rule}; got {bad[0]:g}.")
    return values


def read_rate(rate: Any, name: str = "rate") -> float:
    value = check_rate(rate, name)
    if value.ndim:
        raise ValueError(
            f"`{name}` must be one number. For a rate per feature, use bd.Dropout in a PyMC model."
        )
    return float(value)


def read_rates(rates: Any, name: str = "rates") -> tuple[float, ...]:
    """The rates that a search tries, in order."""
    several = np.iterable(rates) and not isinstance(rates, str)
    grid = check_rate(list(rates) if several else rates, name)
    if grid.ndim != 1 or not grid.size:
        raise ValueError(f"`{name}` must list the rates to try, as in [0, 0.1]; got {rates!r}.")
    return tuple(np.unique(grid).tolist())


def spread_uniforms(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Scrambled Sobol points, (count, dim). A Latin hypercube fills dims past Sobol's limit."""
    n_sobol = min(dim, qmc.Sobol.MAXDIM)
    blocks = [qmc.Sobol(n_sobol, rng=rng).random(count)] if dim else [np.empty((count, 0))]
    if dim > n_sobol:
        blocks.append(qmc.LatinHypercube(dim - n_sobol, rng=rng).random(count))
    # Sobol points lie on a grid that includes 0, where a normal quantile is infinite.
    return np.clip(np.hstack(blocks), 2.0**-31, 1 - 2.0**-31)
