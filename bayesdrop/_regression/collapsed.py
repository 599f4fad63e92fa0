"""MCMC for the normal family with groups, on the factors' sds alone.

Given each sd as a multiple sₖ of σ, the model is conjugate. So θ is integrated out:

    p(log s, σ² | y) ∝ |Λ|^−½ Π sₖ^−qₖ rate^−shape · inverse-gamma(σ² | shape, rate) · Π p(log sₖσ),

where factor k has qₖ groups, and Λ, `shape` and `rate` are those of `Conjugate` at s. A Metropolis
step proposes s afresh, from tables of that density along each axis, and σ² from the inverse-gamma.
θ is then drawn exactly. The tables affect only how often a proposal is accepted.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import interpolate, special

from bayesdrop._regression.blocks import Predictor, Variables
from bayesdrop._regression.conjugate import Conjugate
from bayesdrop._regression.point_fit import LARGEST_SCALE, fit_point
from bayesdrop._regression.problem import GROUP_SD_SCALE, Problem

_BOUNDS = (-40.0, np.log(LARGEST_SCALE))  # of log s
_TABLE_DEPTH = 20.0  # nats below the peak
_CELLS = 2000
_WIDE_SHARE, _WIDE_POWER = 0.03, 0.2  # A flatter table guards the tails.
_WARM_UP = 10
# With more coefficients left to factorise than this, one factorisation serves several draws.
_CHEAP, _DRAWS_PER_COSTLY_STEP = 400, 3


class _State(NamedTuple):
    logs: NDArray  # of s
    sigma: float
    log_density: float  # less that of σ² under the inverse-gamma
    fit: Any  # a `Conjugate` of the grouped form


def draw_collapsed(
    problem: Problem, predictor: Predictor, chains: int, draws: int, rng: np.random.Generator
) -> tuple[Variables, NDArray]:
    """The draws, chain after chain, and whether each one's latest fresh proposal was accepted."""
    sizes = np.array([len(factor.labels) for factor in predictor.factors])
    prior_scale = GROUP_SD_SCALE * problem.response.spread

    def state_at(logs: NDArray, typical: bool = False) -> _State:
        fit: Any = Conjugate(problem, predictor.with_scales(np.exp(logs)))
        sigma = np.sqrt(fit.rate / (fit.shape if typical else rng.gamma(fit.shape)))
        sd = np.exp(logs) * sigma / prior_scale
        evidence = -fit.precision.log_determinant / 2 - sizes @ logs - fit.shape * np.log(fit.rate)
        return _State(logs, sigma, evidence + np.sum(np.log(sd) - sd**2 / 2), fit)

    peak = state_at(np.log(fit_point(problem, predictor).scales), typical=True)
    tables = [_Table(lambda logs: state_at(logs, True), peak, k, q) for k, q in enumerate(sizes)]
    costly = problem.design.shape[1] - sizes.max() > _CHEAP
    # Where sds trade off against each other, a random walk reaches what the tables miss.
    walks = len(sizes) > 1 and not costly
    stride = np.array([table.sd for table in tables]) * 2 / np.sqrt(len(sizes))

    def excess(state: _State) -> float:
        return state.log_density - sum(map(_Table.log_density, tables, state.logs))

    def step(state: _State) -> tuple[_State, bool]:
        proposal = state_at(np.array([table.draw(rng) for table in tables]))
        accepted = excess(proposal) - excess(state) > -rng.exponential()
        state = proposal if accepted else state
        if walks and _inside(logs := state.logs + stride * rng.standard_normal(len(sizes))):
            proposal = state_at(logs)
            if proposal.log_density - state.log_density > -rng.exponential():
                state = proposal
        return state, accepted

    theta = np.empty((chains, draws, problem.design.shape[1] + 1))
    sigma, accepted = np.empty((chains, draws)), np.empty((chains, draws), bool)
    sd, each = np.empty((chains, draws, len(sizes))), _DRAWS_PER_COSTLY_STEP if costly else 1
    for chain in range(chains):
        state = peak
        for start in range(-_WARM_UP * each, draws, each):
            state, moved = step(state)
            if start >= 0:
                place = chain, slice(start, start + each)
                state.fit.precision.draw_into(theta[place], rng)
                theta[place] = state.fit.mean + state.sigma * theta[place]
                sigma[place], accepted[place] = state.sigma, moved
                sd[place] = state.sigma * np.exp(state.logs)
    variables = problem.coefficients(predictor, theta.reshape(sigma.size, -1))
    variables |= {factor.sd: sd[..., k].ravel() for k, factor in enumerate(predictor.factors)}
    return variables | {"sigma": sigma.ravel()}, accepted


def _inside(logs: NDArray) -> bool:
    return bool(np.all((_BOUNDS[0] <= logs) & (logs <= _BOUNDS[1])))


class _Table:
    """A piecewise constant law of one log s, from the density along its axis through the peak."""

    def __init__(self, state_at: Any, peak: _State, axis: int, groups: int) -> None:
        heights = {peak.logs[axis]: 0.0}
        for side, bound in zip((-1, 1), _BOUNDS, strict=True):
            logs, step = peak.logs.copy(), side * 0.7 / np.sqrt(groups)  # No sd is smaller.
            while logs[axis] != bound and heights[logs[axis]] > -_TABLE_DEPTH:
                logs[axis], step = np.clip(logs[axis] + step, *_BOUNDS), 1.25 * step
                heights[logs[axis]] = state_at(logs).log_density - peak.log_density
        nodes = sorted(heights)
        self._edges, self._width = np.linspace(nodes[0], nodes[-1], _CELLS + 1, retstep=True)
        middles = self._edges[:-1] + self._width / 2
        height = interpolate.pchip_interpolate(nodes, [heights[x] for x in nodes], middles)
        self._chances = (1 - _WIDE_SHARE) * special.softmax(height)
        self._chances += _WIDE_SHARE * special.softmax(_WIDE_POWER * height)
        self._cumulative = np.cumulative_sum(self._chances, include_initial=True)
        self.sd = float(np.sqrt(np.cov(middles, aweights=self._chances, ddof=0)))

    def draw(self, rng: np.random.Generator) -> float:
        return float(np.interp(rng.random(), self._cumulative, self._edges))

    def log_density(self, value: float) -> float:
        """Up to a constant."""
        cell = int((value - self._edges[0]) // self._width)
        return float(np.log(self._chances[cell])) if 0 <= cell < _CELLS else -np.inf
