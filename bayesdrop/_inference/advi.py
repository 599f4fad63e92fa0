"""PyMC's ADVI, run until it has converged.

It finds the normal r that maximises E_r[log p(θ) − log r(θ)], by stochastic gradients.

ADVI sees the log density in the standard coordinates of the best normal so far. One learning
rate then suits parameters in any units, and the model is not compiled a second time.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph import Apply, Op

from bayesdrop._graph.interpreter import AS_WRITTEN
from bayesdrop._numerics.laplace import LogDensity
from bayesdrop._numerics.multivariate_normal import Normal
from bayesdrop.exceptions import ConvergenceWarning, _warn

_FIRST_WINDOW = 1000
_UNIT_RHO = np.log(np.expm1(1.0))  # PyMC holds an sd as its inverse softplus.


@contextmanager
def _without_log_lines() -> Iterator[None]:
    """PyMC would announce the end of every window as the end of the fit."""
    logger, silence = logging.getLogger(pm.ADVI.__module__), logging.Filter("nothing")
    logger.addFilter(silence)
    try:
        yield
    finally:
        logger.removeFilter(silence)


@_without_log_lines()
def advi(
    log_density: LogDensity,
    start: Normal,
    rng: np.random.Generator,
    *,
    tolerance: float = 0.1,
    max_iterations: int = 60_000,
) -> Normal:
    """The normal closest in KL to the density, diagonal if `start` is.

    Adam's iterates are averaged over windows of growing length. The fit stops once a window moves
    no mean by `tolerance` sds, and no sd by that fraction.
    """
    size = len(start.mean)
    density = _StandardDensity(log_density, start)
    with pm.Model(model=None) as model:
        pm.Potential("density", density(pm.Flat("z", shape=size))[0])
    family = pm.ADVI if start.is_diagonal else pm.FullRankADVI
    inference = family(model=model, random_seed=int(rng.integers(2**30)))
    average = _Average(inference.approx.params)
    # The jitter of a whole row of the factor adds up in each variance.
    learning_rate = pytensor.shared(0.02 if start.is_diagonal else min(0.02, 0.2 / size))
    inference.fit(
        0,
        score=True,  # Without a score, PyMC never advances the stream of its draws.
        callbacks=[average],
        progressbar=False,
        obj_optimizer=pm.adam(learning_rate=learning_rate),
        # One wild gradient would stall Adam for long enough to look like convergence.
        total_grad_norm_constraint=50.0 * size,
        compile_kwargs={"mode": AS_WRITTEN},
    )
    steps, window, change = 0, max(_FIRST_WINDOW, 0 if start.is_diagonal else 10 * size), np.inf
    while steps < max_iterations:
        window = min(window, max_iterations - steps)
        average.restart(start.is_diagonal)
        inference.refine(window, progressbar=False)
        if average.count < window:  # PyMC swallows the interrupt.
            raise KeyboardInterrupt
        previous, density.frame = density.frame, average.as_normal(density.frame)
        change = np.abs(previous.difference(density.frame)).max()
        if steps and window >= _FIRST_WINDOW and change < tolerance:
            return density.frame
        steps += window
        if change < 1:
            window *= 2
            learning_rate.set_value(learning_rate.get_value() * 0.7)
    _warn(
        f"ADVI had not settled after {steps:,} steps: the last window moved it by "
        f"{change:.2g} sd. The posterior may be far from normal; try method='auto'.",
        ConvergenceWarning,
    )
    return density.frame


class _StandardDensity(Op):
    """The log density and its gradient at the point whose coordinates in `frame` are z."""

    def __init__(self, log_density: LogDensity, frame: Normal) -> None:
        self.log_density, self.frame = log_density, frame

    def make_node(self, z: Any) -> Apply:
        return Apply(self, [z], [pt.dscalar(), z.type()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        (z,) = inputs
        value, gradient = self.log_density(self.frame.at(z))
        gradient = self.frame.standard_gradient(gradient)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            value, gradient = 0.0, -10 * z  # Shrink away from where the density is undefined.
        outputs[0][0], outputs[1][0] = np.asarray(value, float), gradient.astype(z.dtype)

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        return [cotangents[0] * outputs[1]]


class _Average:
    """A callback that averages the variational parameters over a window."""

    def __init__(self, parameters: list) -> None:
        self.mean, self.scale = sorted(parameters, key=lambda parameter: parameter.name != "mu")
        self.size = len(self.mean.get_value())

    def restart(self, diagonal: bool) -> None:
        """Begin a window at the standard normal."""
        scale = np.ones(self.size) if diagonal else np.eye(self.size)[np.tril_indices(self.size)]
        self.mean.set_value(np.zeros(self.size, self.mean.dtype))
        self.scale.set_value((_UNIT_RHO * scale).astype(self.scale.dtype))
        self.count = 0
        self.sums: list[NDArray] = [np.zeros(self.size), np.zeros(len(scale))]

    def __call__(self, *_: Any) -> None:
        self.count += 1
        self.sums[0] += self.mean.get_value(borrow=True)
        self.sums[1] += self.scale.get_value(borrow=True)

    def as_normal(self, frame: Normal) -> Normal:
        mean, scale = (total / self.count for total in self.sums)
        if frame.is_diagonal:
            return Normal(frame.at(mean), frame.factor * np.logaddexp(0, scale))
        lower = np.zeros((self.size, self.size))
        lower[np.tril_indices(self.size)] = scale
        np.fill_diagonal(lower, np.logaddexp(0, np.diag(lower)))
        return Normal(frame.at(mean), frame.factor @ lower)
