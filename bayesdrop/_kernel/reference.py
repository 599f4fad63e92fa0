"""Every exact expectation in plain array operations: slow, short, and the judge of the fast forms.

`xp` is NumPy or ``jax.numpy``, so JAX can compile and differentiate all of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bayesdrop._kernel import gumbel
from bayesdrop._kernel.fourier import FourierRule, Level, Span, survey
from bayesdrop._kernel.hermite import MOST_CANCELLATION, HermiteRule, root_factorials
from bayesdrop._kernel.laws import Bernoulli
from bayesdrop._kernel.rules import (
    LEVELS,
    MOST_HERMITE,
    Rule,
    change_along,
    crossed,
    hides_peak,
    integrate,
    least_width,
)


@dataclass(frozen=True)
class DenseNoise:
    """h = μ + N(0, variance) + Σⱼ terms[i, j] · (mᵢⱼ/pᵢⱼ − 1), at the rates ``rates[kinds]``."""

    xp: Any
    mu: Any
    variance: Any
    terms: Any
    kinds: Any
    rates: np.ndarray

    def hermite_means(self, least: Any, count: int) -> tuple[Any, Any]:
        xp, series = self.xp, Bernoulli().cumulant_series(self.rates, count).T
        variance = self.variance + (Bernoulli().variance(self._rates) * self.terms**2).sum(1)
        scale = xp.sqrt(variance + least**2)
        jumps = (self.terms / (1 - self._rates) / scale[:, None])[:, :, None]
        powers, orders = xp.ones_like(jumps), np.arange(count)
        while powers.shape[2] < count:
            powers, jumps = xp.concatenate([powers, powers * jumps], axis=2), jumps * jumps
        # The logarithm B of the means' generating function, as a series that starts at t².
        logs = (xp.asarray(series)[self.kinds] * powers[:, :, :count]).sum(1)
        logs = xp.where(orders == 2, (variance / scale**2 - 1)[:, None] / 2, logs)
        # exp B = 1 + B (1 + B/2 (1 + …)), in which a product by B is one by a Toeplitz matrix.
        times_logs = xp.tensordot(logs, np.equal.outer(orders, orders[:, None] - orders) * 1.0, 1)
        means = one = xp.zeros_like(logs) + (orders == 0)
        for depth in range(count // 2, 0, -1):
            means = one + xp.matvec(times_logs, means) / depth
        roots = root_factorials(count)
        cancels = xp.abs(logs[:, -2:]).sum(1, keepdims=True) * roots[-1] > MOST_CANCELLATION
        return scale, xp.where(cancels, xp.inf, means * roots)

    def bounds(self) -> tuple[Any, Any]:
        xp, dropped, kept = self.xp, -self.terms, self.terms * Bernoulli().variance(self._rates)
        ends = -xp.minimum(dropped, kept).sum(1), xp.maximum(dropped, kept).sum(1)
        limits = xp.where(self.variance[:, None] > 0, xp.inf, xp.stack(ends, axis=1))
        return limits, ((kept - dropped) ** 2).sum(1) / 4 + self.variance

    def transform(self, tilt: Any, spacing: Any, origin: Any, count: int) -> tuple[Any, Any]:
        xp, t = self.xp, spacing[:, None] * np.arange(count)
        tilted = t - 1j * tilt[:, None]
        angles, rates = self.terms[:, :, None] * tilted[:, None], self._rates[:, :, None]
        factors = Bernoulli().characteristic(angles, rates, xp)
        normal = xp.exp((tilted[:, :1] ** 2 - tilted**2) * self.variance[:, None] / 2)
        phi = (factors / factors[:, :, :1]).prod(axis=1) * normal
        return phi * xp.exp(-1j * t * origin[:, None]), self.log_mean_exp(tilt)

    def characteristic(self, t: Any, origin: Any) -> tuple[Any, Any]:
        """The real and imaginary parts of E exp(it(h − μ − origin)), for each row's t.

        It adds up the factors' logs, which JAX differentiates far sooner than their product.
        """
        xp, f = self.xp, self._rates[:, :, None]
        half, balance = self.terms[:, :, None] / (2 - 2 * f) * t[:, None], 1 - 2 * f
        real, imag = xp.cos(half), balance * xp.sin(half)
        size = xp.exp((xp.log(real**2 + imag**2).sum(1) - self.variance[:, None] * t**2) / 2)
        angle = (xp.arctan2(imag, real) - balance * half).sum(1) - t * origin[:, None]
        return size * xp.cos(angle), size * xp.sin(angle)

    def log_mean_exp(self, tilt: Any) -> Any:
        """log E exp(tilt · (h − μ)), which is also the closed form of every log link."""
        xp, a, f = self.xp, self.terms * tilt[:, None], self._rates
        excess = f * xp.expm1(-a) + (1 - f) * xp.expm1(a * f / (1 - f))
        return xp.log1p(excess).sum(1) + self.variance * tilt**2 / 2

    @property
    def _rates(self) -> Any:
        return self.xp.asarray(self.rates)[self.kinds]


def expectation(
    g: Callable[..., Any],
    noises: Sequence[DenseNoise],
    nodes: int,
    hold: Callable[[Any], Any] = lambda x: x,
    components: Callable[..., Sequence[Any]] = lambda *h: (),
) -> tuple[Any, Any]:
    """E g(h) in each row on one of the `LEVELS`, and whether that is within the tolerance.

    g takes each predictor's values with an axis for the rows, then one for each predictor. `hold`
    marks the range as constant for a caller that differentiates. `components` takes what g does,
    and gives the log of each component of a mixture.
    """
    xp, level = noises[0].xp, LEVELS.tolist().index(nodes)

    def values(offsets: Sequence[Any], of: Any = g) -> Any:
        return of(*crossed([n.mu[:, None] + x for n, x in zip(noises, offsets, strict=True)]))

    centre = values([xp.zeros((1, 1))] * len(noises))
    bounds = hold([noise.bounds() for noise in noises])
    rules: list[Rule] = []
    for axis, noise in enumerate(noises):
        least = hold(least_width(noise.mu, level))
        if nodes <= MOST_HERMITE:
            rules.append(HermiteRule(xp, noise, nodes, least))
            continue
        change = partial(change_along, xp, lambda x: hold(values(x) - centre), bounds, axis)
        span = Span(*hold(survey(xp, change, *bounds[axis])))
        rules.append(FourierRule(xp, noise, span, Level(nodes), least))
    changes = values([rule.nodes for rule in rules]) - centre
    hidden = xp.zeros((len(changes), len(rules)), bool)
    for log in values(hold([rule.nodes for rule in rules]), components):
        hidden |= hides_peak(xp, rules, log)
    value, shares, _ = integrate(xp, rules, changes, centre.ravel(), hidden)
    return value, (shares <= 1).all(axis=1)


def softmax_gap(
    noise: DenseNoise,
    classes: int,
    nodes: int,
    accuracy: gumbel.Accuracy,
    hold: Callable[[Any], Any] = lambda x: x,
) -> tuple[Any, Any]:
    """E log Σ exp h − log Σ exp μ in each row, and whether so many `nodes` were enough.

    `noise` holds the classes of each row in turn.
    """
    xp, rule = noise.xp, gumbel.rule(nodes, accuracy.step)
    mu = noise.mu.reshape(-1, classes)
    mu = mu - hold(mu.max(axis=1, keepdims=True))
    plain = xp.log(xp.exp(mu).sum(axis=1))

    def windows_of(mu: Any, noise: DenseNoise) -> gumbel.Windows:
        limits, proxy = noise.bounds()
        mu, limits, proxy = hold((mu, limits.reshape(*mu.shape, 2), proxy.reshape(mu.shape)))
        return gumbel.Windows.of(xp, mu, limits, proxy, accuracy)

    unscaled = windows_of(mu, noise)
    scale = unscaled.scale(xp)
    mu, by_cell = xp.maximum(mu / scale, gumbel.FAR_BELOW), xp.repeat(scale, classes, axis=0)
    noise = replace(
        noise, variance=noise.variance / by_cell[:, 0] ** 2, terms=noise.terms / by_cell
    )
    windows = windows_of(mu, noise)
    first = (windows.first + (hold(mu) - mu)).ravel()
    real, imag = noise.characteristic(rule.spacing * np.arange(1, nodes)[None], first)
    own = first[:, None] * rule.table[0] + rule.table[1]
    own += real @ rule.table[2::2] + imag @ rule.table[3::2]
    index = windows.lags.reshape(-1, 1) + np.arange(nodes)
    inside = xp.minimum(index, nodes - 1)
    passes = xp.take_along_axis(own, inside.astype(int), 1) * xp.exp((inside - index) * rule.step)
    area = (1 - (1 - passes).reshape(*mu.shape, nodes).prod(axis=1)) @ rule.weights
    return scale[:, 0] * (windows.start + rule.offset + area) - plain, unscaled.nodes <= nodes
