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

from bayesdrop._regression.drawing.scale_table import BOUNDS, ScaleTable, draws_per_factorisation
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.point_fit import fit_point
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import GROUP_SD_SCALE, Problem, Shrinkage

_GUARD = 0.03  # the share of proposals from a flatter table, which reaches into the tails
_WARM_UP = 10


class _State(NamedTuple):
    logs: NDArray  # of s
    sigma: float
    log_density: float  # less that of σ² under the inverse-gamma
    fit: Any  # a `Conjugate` of the grouped form


def draw_collapsed(
    problem: Problem, shrinkage: Shrinkage, chains: int, draws: int, rng: np.random.Generator
) -> tuple[Variables, NDArray]:
    """The draws, chain after chain, and whether each one's latest fresh proposal was accepted."""
    factors, prior_scale = problem.predictor.factors, GROUP_SD_SCALE * problem.response.spread
    sizes = np.array([len(factor.labels) for factor in factors])

    def state_at(logs: NDArray, typical: bool = False) -> _State:
        fit: Any = Conjugate(problem, problem.with_scales(shrinkage, np.exp(logs)))
        sigma = np.sqrt(fit.rate / (fit.shape if typical else rng.gamma(fit.shape)))
        sd = np.exp(logs) * sigma / prior_scale
        evidence = -fit.precision.log_determinant / 2 - sizes @ logs - fit.shape * np.log(fit.rate)
        return _State(logs, sigma, evidence + np.sum(np.log(sd) - sd**2 / 2), fit)

    peak = state_at(np.log(fit_point(problem, shrinkage).scales), typical=True)
    tables = [
        ScaleTable(lambda logs: state_at(logs, True).log_density, peak.logs, k, size, _GUARD)
        for k, size in enumerate(sizes)
    ]
    each = draws_per_factorisation(problem.design)
    # Where sds trade off against each other, a random walk reaches what the tables miss.
    walks = len(sizes) > 1 and each == 1
    stride = np.array([table.sd for table in tables]) * 2 / np.sqrt(len(sizes))

    def excess(state: _State) -> float:
        return state.log_density - sum(map(ScaleTable.log_density, tables, state.logs))

    def step(state: _State) -> tuple[_State, bool]:
        proposal = state_at(np.array([table.quantile(rng.random()) for table in tables]))
        accepted = excess(proposal) - excess(state) > -rng.exponential()
        state = proposal if accepted else state
        if walks and _inside(logs := state.logs + stride * rng.standard_normal(len(sizes))):
            proposal = state_at(logs)
            if proposal.log_density - state.log_density > -rng.exponential():
                state = proposal
        return state, accepted

    theta = np.empty((chains, draws, problem.design.shape[1] + 1))
    sigma, accepted = np.empty((chains, draws)), np.empty((chains, draws), bool)
    sd = np.empty((chains, draws, len(sizes)))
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
    variables = problem.coefficients(theta.reshape(sigma.size, -1))
    variables |= {factor.sd: sd[..., k].ravel() for k, factor in enumerate(factors)}
    return variables | {"sigma": sigma.ravel()}, accepted.ravel()


def _inside(logs: NDArray) -> bool:
    return bool(np.all((BOUNDS[0] <= logs) & (logs <= BOUNDS[1])))
