"""Exact draws at a few gradients each, where the posterior is close to normal."""

import time
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from xarray import DataTree

from bayesdrop._compat.pymc import Step
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.choice import MOST_PARAMETERS, is_large_and_wide
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._inference.mcmc import run_chains
from bayesdrop._inference.surrogate import Surrogate, surrogate_density
from bayesdrop._numerics.laplace import LogDensity, climb, search_mode
from bayesdrop._numerics.multivariate_normal import Normal, SinglePrecisionNormal
from bayesdrop._numerics.split_hmc import (
    Estimate,
    SplitHMC,
    State,
    acceptance,
    calibrate,
    fit_to_bulk,
    passes_pilot,
)
from bayesdrop._numerics.waiting import waiting
from bayesdrop.exceptions import UnsupportedModelError

_OTHER_STARTS = 3
_TILT_ROUNDS, _TILT_PAIRS = 2, 3
_SETTLED_SHIFT = 0.3  # in sds. The next round's is about a tenth of it.
# Below this the surrogate is too poor, and NUTS or the step does better.
_GUIDED_ACCEPTANCE = 0.7
_DIVERGENCE = 1000.0
_SKETCH_NODES, _SKETCH_CHECKS = (6, 8, 12, 18), 8
# The judge hears about four times this share of the moves, and takes several times as long.
_MOST_DOUBT = 0.01


def run_split_hmc(plan: Plan, options: dict[str, Any], *, insist: bool) -> DataTree | None:
    """The draws, or None if the posterior does not suit the method and we need not `insist`."""
    flat = FlatDensity(plan, is_pooled=True)
    if flat.sampled or flat.size > MOST_PARAMETERS:
        raise UnsupportedModelError(
            f"method='split_hmc' needs at most {MOST_PARAMETERS:,} parameters and an expectation "
            "that samples no masks. Use method='auto'."
        )
    # Quadrature is too slow to steer by, and so is the kernel over the many steps of a wide model.
    # Then they only judge where each trajectory ends.
    guide = surrogate_density(flat) if flat.is_costly or is_large_and_wide(plan) else flat
    flat.compile(sketch=flat.has_sketch)
    guide.compile()
    began, rng = time.perf_counter(), np.random.default_rng(options["random_seed"])
    surrogate = Surrogate(guide, flat, rng)
    peak = _only_peak(surrogate, flat.ravel(flat.template), rng)
    if peak is None:
        if not insist:
            return None
        raise UnsupportedModelError(
            "method='split_hmc' needs one smooth peak, and the search from several starting "
            "points found none, or more than one. Use method='auto'."
        )
    with waiting("Tuning split HMC"):
        if guide is flat:
            sampler, suits = _unguided(surrogate, peak, rng, most_steps=32 if insist else 4)
        else:
            sampler, suits = _guided(surrogate, peak, rng)
    if not suits and not insist:
        return None
    preparing = time.perf_counter() - began
    step = _SplitStep(sampler=sampler, flat=flat, model=flat.model)
    idata = run_chains(flat.model, "split_hmc", options | {"step": step})
    idata.posterior.attrs["sampling_time"] += preparing
    return idata


def _unguided(
    surrogate: Surrogate, peak: Normal, rng: np.random.Generator, most_steps: int
) -> tuple[SplitHMC, bool]:
    normal = SinglePrecisionNormal.of(fit_to_bulk(surrogate, peak, rng))
    sampler = SplitHMC(surrogate, normal, judge=surrogate.target.value)
    return calibrate(sampler, peak.mean, rng, most_steps)


def _guided(surrogate: Surrogate, peak: Normal, rng: np.random.Generator) -> tuple[SplitHMC, bool]:
    """A sampler that steers by the surrogate, tilted to match the target where the draws lie."""
    flat = surrogate.target
    # With a sketch, moves may take no steps, and so lean on the normal alone.
    normal, mode = fit_to_bulk(surrogate, peak, rng, in_full=flat.has_sketch), peak.mean
    for _ in range(_TILT_ROUNDS):
        z, before = rng.standard_normal((_TILT_PAIRS, len(mode))), surrogate.tilt
        surrogate.fit_tilt(list(normal.at(np.r_[z, -z])), 1)
        # A tilt moves a normal by its covariance times that tilt.
        moved = normal.at(shift := normal.standard_gradient(surrogate.tilt - before))
        normal, mode = Normal(moved, normal.factor), mode + moved - normal.mean
        if np.linalg.norm(shift) < _SETTLED_SHIFT:
            break
    # Where the tilt has moved it far, the curvature is another.
    if np.abs(peak.difference(Normal(mode, peak.factor))).max() > 1:
        normal = fit_to_bulk(surrogate, normal, rng)
    normal = SinglePrecisionNormal.of(normal)
    estimate = _sketch(flat, normal.draw(_SKETCH_CHECKS, rng)[0]) if flat.has_sketch else None
    # Two steps cost little beside a judge that hears every case, and save rejections.
    sampler = SplitHMC(surrogate, normal, 0 if estimate else 2, flat.value, estimate)
    sampler, suits = calibrate(sampler, mode, rng, most_steps=16)
    if sampler.judge is None:  # Steps are calibrated on the surrogate alone.
        sampler = replace(sampler, judge=flat.value)
        suits = suits and passes_pilot(sampler, rng, _GUIDED_ACCEPTANCE)
    return sampler, suits


def _sketch(flat: FlatDensity, points: np.ndarray) -> Estimate | None:
    """The sketch of the fewest nodes that follows the exact value closely there, if any does."""
    values = np.array([flat.value(point) for point in points])
    estimates = (Estimate(partial(flat.sketch, count), points, values) for count in _SKETCH_NODES)
    return next((each for each in estimates if each.doubt <= _MOST_DOUBT), None)


@waiting("Searching for the mode")
def _only_peak(
    log_density: LogDensity, start: np.ndarray, rng: np.random.Generator
) -> Normal | None:
    """Laplace's normal, if climbs from starts as scattered as NUTS's all end at its mean."""
    if not np.isfinite(log_density(start)[0]):
        return None
    normal, distance = search_mode(log_density, start, max_rounds=6)
    if distance > 0.01:
        return None
    for other in start + rng.uniform(-1, 1, (_OTHER_STARTS, len(start))):
        if np.isfinite(log_density(other)[0]):
            end = climb(log_density, Normal(other, normal.factor), max_steps=200)
            if np.abs((end - normal.mean) / normal.sd).max() > 0.1:
                return None
    return normal


class _SplitStep(Step):
    """Lends the sampler PyMC's parallel chains and traces. Chains start from the normal."""

    name = "split_hmc"
    default_tune_steps = 50
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        "acceptance_rate": (np.float64, []),
        "diverging": (bool, []),
        "energy_error": (np.float64, []),
        "lp": (np.float64, []),
        "n_steps": (np.int64, []),
    }

    def __init__(self, *, sampler: SplitHMC, flat: FlatDensity, model: Any) -> None:
        self.vars, self._tuned, self._flat = model.value_vars, sampler, flat

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        # No chain inherits the doubts of another, as it would if they ran in turn.
        self._sampler = replace(self._tuned, estimate=copy(self._tuned.estimate))
        self._state: State = self._sampler.first_state(self.rng)

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        self._state, error = self._sampler.move(self._state, self.rng)
        stats = {
            "acceptance_rate": acceptance(error),
            "diverging": error > _DIVERGENCE,
            "energy_error": error,
            "lp": self._state.value,
            "n_steps": self._sampler.steps,
        }
        return point | self._flat.unravel(self._state.point), [stats]
