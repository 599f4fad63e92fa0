"""The route of a regression on arrays, which needs no graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import Parameter
from bayesdrop._families.formulas import NUMPY
from bayesdrop._numerics.blocks import blocks
from bayesdrop._regression.drawing.centring import centred
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import Mode, find_mode
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior
from bayesdrop._regression.fitting.point_fit import fit_point
from bayesdrop._regression.fitting.shrinkage import heavy_tailed, shrinkage_of
from bayesdrop._regression.model.blocks import Variables
from bayesdrop._regression.model.problem import GROUP_SD_SCALE, Problem, Shrinkage
from bayesdrop._regression.model.setting import Setting
from bayesdrop._routes.gaps import even_normals, gap_variances
from bayesdrop._stage.calibration import (
    Calibration,
    Draws,
    Gains,
    Shift,
    gain_factor,
    gain_for,
    recentring,
)
from bayesdrop._stage.fitting import calibrate
from bayesdrop._stage.route import Knobs, Node
from bayesdrop._stage.weights import DRAWS, one_copy
from bayesdrop._tuning.splits import Split, make_splits

FEATURES = "w_tilde"  # Nodes have the names that they have in the PyMC model.
GAPS = "gaps"  # Their noise is fitted as the gain of a node at rate 0.5 would be.
_HELD_STILL = 1e-3  # the prior sd that keeps a parameter's free value where it is
_MOST_FOLLOWERS = 200
_PRIOR_TAIL = 3.3  # A half-normal exceeds so many times its scale once in a thousand.


@dataclass(eq=False)
class RegressionRoute:
    """With `gaussian`, the fit took the predictor as normal over the masks."""

    problem: Problem
    setting: Setting
    shrinkage: Shrinkage
    gaussian: bool = False
    gap_variances: Any = None

    def calibration(self, draws: Draws) -> Calibration:
        found = self._with_gaps(draws)
        for factor in self.problem.predictor.factors:
            if (node := f"{factor.effect}_tilde") in found.gains:
                found = recentred(found, node, self._rates[node][0], factor.effect, draws)
        return found

    def _with_gaps(self, draws: Draws) -> Calibration:
        features, weights = self.problem.predictor.features, self.problem.response.weights
        if features.gaps is None or not any(p.is_dispersion for p in self.problem.parameters):
            return calibrate(self, draws)
        kept = self.setting.gain * draws["w"].mean(axis=0) / (1 - self._rates[FEATURES])
        variances = gap_variances(features, kept, weights)
        if not np.any(features.gaps @ variances):
            return replace(calibrate(self, draws), gap_variances=variances.tolist())
        found = calibrate(replace(self, gap_variances=variances), draws)
        gains = dict(found.gains)
        factor = 1 + gains.pop(GAPS, 0.0)
        return replace(found, gains=gains, gap_variances=(factor**2 * variances).tolist())

    @cached_property
    def knobs(self) -> Knobs:
        problem, setting = self.problem, self.setting
        nodes = {
            name: Node(float(rates.max()), name != FEATURES)
            for name, rates in self._rates.items()
            if rates.any()
        }
        is_sparse = setting.prior == "sparse"
        gaps = {} if self.gap_variances is None else {GAPS: Node(0.5, False)}
        if problem.observations < 2 or not (nodes or gaps or is_sparse or setting.gain != 1):
            return Knobs(given=self._plain_gain)
        shifts = {p.name: Shift(lower=p.floor) for p in self._noise_parameters}
        names = ("w", "intercept", *(factor.effect for factor in problem.predictor.factors))
        knobs = Knobs(gaps, shifts=shifts, spread_variables=names, has_seen_rows=self.has_seen_rows)
        knobs = replace(knobs, is_noise_inflated=is_sparse or bool(gaps))
        if setting.gain != 1:
            return replace(knobs, given=self._plain_gain)
        knobs = replace(knobs, nodes=nodes | gaps)
        if not nodes:
            return knobs
        classes = np.eye(problem.outputs) if problem.family.per_class else [1.0]
        kept = np.flatnonzero(self._rates[FEATURES] == 0)[:_MOST_FOLLOWERS]
        columns = (np.arange(len(self._rates[FEATURES])) == j for j in kept)
        followers = [{"w": np.multiply.outer(column, k)} for column in columns for k in classes]
        return replace(knobs, levels=[{"intercept": k} for k in classes], followers=followers)

    @property
    def has_seen_rows(self) -> bool:
        """The sparse prior's variances were fitted to y."""
        return self.setting.prior == "sparse"

    def rows(self, most: float) -> list["RegressionRows"]:
        if len(self.problem.response.y) <= most:
            return [self._all_rows]
        if most not in self._samples:
            self._samples[most] = RegressionRows(self, self._sample(most))
        return [self._samples[most]]

    def folds(self, draws: Draws, most: float) -> Iterator[tuple["RegressionRows", Variables]]:
        is_taken, splits = self._sample(most), []
        for train, test, weights in make_splits(self.problem, None):
            splits.append(Split(train, test[is_taken[test]], weights[is_taken[test]]))
        return self.refits(splits, draws)

    def log_prior(self, draws: Draws, gains: Gains) -> NDArray:
        """Its priors only shrink, and pin no coefficient to a value."""
        return np.zeros(len(draws["w"]))

    def gained(self, draws: Draws, gains: Gains, new_group_gains: Gains | None = None) -> Variables:
        """The draws with the gains folded into their coefficients, effects and sds."""
        found, predictor = dict(draws), self.problem.predictor
        if FEATURES in gains:
            factor = gain_factor(gains[FEATURES], self._rates[FEATURES])
            found["w"] = np.einsum("sj...,j->sj...", draws["w"], factor)
            pivot = predictor.features.design.center * (factor - 1)
            found["intercept"] = draws["intercept"] - np.einsum("sj...,j->s...", draws["w"], pivot)
        # A few groups leave an sd a long tail, which a gain must not take beyond its prior's.
        largest = _PRIOR_TAIL * GROUP_SD_SCALE * self.problem.family.unit(self.problem.response)
        for factor in predictor.factors:
            if (node := f"{factor.effect}_tilde") in gains:
                rate = self._rates[node][0]
                found[factor.effect] = draws[factor.effect] * gain_factor(gains[node], rate)
                if new_group_gains and factor.sd in draws:
                    sd = draws[factor.sd] * gain_factor(new_group_gains[node], rate)
                    found[factor.sd] = np.minimum(sd, np.maximum(draws[factor.sd], largest))
        return found | self.derived(draws)

    def derived(self, draws: Draws) -> Variables:
        """The variables that follow from a parameter, as cutpoints do from their gaps."""
        found: Variables = {}
        for p in self.problem.parameters:
            if p.argument != p.name:
                found |= p.variables(p.free(draws[p.name]))
        return found

    def refits(
        self, splits: list[Split], draws: Draws, count: int = DRAWS
    ) -> Iterator[tuple["RegressionRows", Variables]]:
        """Each fold's test rows, and draws from Laplace's normal given its training rows.

        The noise stays as it is in `draws`, since at a joint mode it would be far too small.
        """
        problem, rng = replace(self.problem), np.random.default_rng(0)
        if not problem.family.conjugate:
            problem.parameters = [
                replace(p, mean=p.free(draws[p.name]).mean(), sd=_HELD_STILL, guess=None)
                if p.is_dispersion
                else p
                for p in self.problem.parameters
            ]
            likelihood = Likelihood(problem, self.shrinkage.rates, self.gaussian)
        for split, shrinkage in self.with_priors(splits):
            if problem.family.conjugate:
                part = problem.with_weights(split.train)
                shrinkage = part.with_scales(shrinkage, fit_point(part, shrinkage).scales)
                found = Conjugate(part, shrinkage).draw(count, rng)
            else:
                found = laplace_given(likelihood, shrinkage, split.train, count, rng)
            yield RegressionRows(self, split.is_tested, split.test_weights), found

    def with_priors(self, splits: list[Split]) -> Iterator[tuple[Split, Shrinkage]]:
        """The splits that test anything. Under the sparse prior each fits its own variances."""
        law = heavy_tailed(self.problem, self.setting) if self.setting.prior == "sparse" else None
        for split in (split for split in splits if len(split.test)):
            if law is None:
                yield split, self.shrinkage
                continue
            density = law(split.train)
            relative = density.relative(find_mode(density, 1e-6).point)
            yield split, shrinkage_of(self.problem, self.setting, relative)

    @cached_property
    def _rates(self) -> dict[str, NDArray]:
        predictor = self.problem.predictor
        names = [FEATURES, *(f"{factor.effect}_tilde" for factor in predictor.factors)]
        rates = np.r_[0.0, self.shrinkage.rates]
        return {name: rates[place] for name, place in zip(names, predictor.places, strict=True)}

    @property
    def _noise_parameters(self) -> list[Parameter]:
        """Dispersions, and the gaps between cutpoints, which were also fitted to the masks."""
        return [p for p in self.problem.parameters if p.scale == "log"]

    @cached_property
    def _plain_gain(self) -> Calibration:
        """A setting's, which turns the whole predictor about the mean of y, or else about 0."""
        problem, log_gain = self.problem, float(np.log(self.setting.gain))
        if not log_gain:
            return Calibration()
        pivot = problem.intercept_mean if problem.family.link.in_units_of_y else 0.0
        names = [name for f in problem.predictor.factors for name in (f.effect, f.sd)]
        shifts = dict.fromkeys(["w", *names], Shift(log_gain))
        return Calibration(shifts=shifts | {"intercept": Shift(log_gain, float(pivot))})

    @cached_property
    def _all_rows(self) -> "RegressionRows":
        return RegressionRows(self)

    @cached_property
    def _samples(self) -> dict[float, "RegressionRows"]:
        return {}

    def _sample(self, most: float) -> NDArray:
        count = len(self.problem.response.y)
        return np.random.default_rng(0).random(count) < most / count


class RegressionRows:
    """Those that are taken, by default all. They may count with `weights` of their own."""

    def __init__(self, route: RegressionRoute, is_taken: Any = None, weights: Any = None) -> None:
        some = route.problem if is_taken is None else route.problem.taking(is_taken)
        if weights is not None:
            some.response = replace(some.response, weights=weights)
        self._route, self.problem = route, some
        self._taken = slice(None) if is_taken is None else is_taken
        self.counts = some.response.weights
        self.removed = one_copy(self.counts, some.response.are_counts)
        self._parameters = route.problem.parameters

    @property
    def reads(self) -> Sequence[str]:
        return [parameter.name for parameter in self._parameters]

    @cached_property
    def gap_sds(self) -> NDArray:
        """Of what is missing from each row's predictor."""
        gaps = self._route.problem.predictor.features.gaps
        return np.sqrt(gaps @ self._route.gap_variances)[self._taken]

    def expected(self, draws: Draws) -> NDArray:
        return self._likelihood.pointwise(self._route.problem.as_points(dict(draws)))

    def predictor(self, draws: Draws, gains: Gains) -> NDArray:
        problem, gained = self._route.problem, self._route.gained(draws, gains)
        count, size = len(gained["w"]), problem.design.shape[1] + 1
        theta = problem.as_points(gained)[:, : size * problem.outputs].reshape(count, size, -1)
        h = self.problem.design.dot(np.moveaxis(theta, 0, 1).reshape(size, -1))
        h += self.problem.response.offset[:, None]
        return np.ascontiguousarray(np.moveaxis(h.reshape(len(h), count, -1), 0, 1))

    def log_density(self, predictor: NDArray, draws: Draws, gains: Gains) -> NDArray:
        if GAPS in gains:
            noise = np.outer(even_normals(len(predictor)), (1 + gains[GAPS]) * self.gap_sds)
            predictor = predictor + noise[..., None]
        draws = {**draws, **self._route.derived(draws)}
        params = {p.argument: draws[p.argument] for p in self._parameters}
        return log_density(self.problem.family, self.problem.response, predictor, params)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood(self.problem, self._route.shrinkage.rates, self._route.gaussian)


def recentred(found: Calibration, node: str, rate: float, effect: str, draws: Draws) -> Calibration:
    """With the effects' mean in the intercept, which changes only what new groups get."""
    mean, narrowing = recentring(draws[effect])
    gain = gain_factor(found.gains[node], rate)
    new_group_gain = narrowing * gain_factor(found.new_group_gains[node], rate)
    moves = {effect: -mean, "intercept": found.moves.get("intercept", 0.0) + gain * mean}
    gains = {node: float(gain_for(new_group_gain, rate))}
    return replace(
        found, moves={**found.moves, **moves}, new_group_gains={**found.new_group_gains, **gains}
    )


def log_density(family: Any, response: Any, h: NDArray, params: Draws) -> NDArray:
    """Of a `response` at draws of its predictor, with the outputs last, and of its parameters."""
    trials = {} if response.trials is None else {"trials": response.trials}
    at = partial(family.log_density, NUMPY, response.y, **trials)
    found = np.empty(h.shape[:2])
    h = h if family.per_class else h[..., 0]
    with np.errstate(over="ignore", invalid="ignore"):
        if any(values.ndim > 1 for values in params.values()):
            for s, own in enumerate(h):  # These formulas take one draw at a time.
                found[s] = at(own, **{name: values[s] for name, values in params.items()})
        else:
            for some in blocks(len(h), h[0].size):
                found[some] = at(h[some], **{k: v[some, None] for k, v in params.items()})
    return found


def laplace_given(
    likelihood: Likelihood, shrinkage: Shrinkage, weights: NDArray, count: int, rng: Any
) -> Variables:
    """Draws of the coefficients, with all else at its mode, given rows of these `weights`."""
    problem = likelihood.problem
    fit = fit_point(problem, shrinkage, None, likelihood, weights)
    density = LogPosterior(problem, problem.with_scales(shrinkage, fit.scales), likelihood, weights)
    density, mode = centred(density, Mode(fit.point, density(fit.point), fit.converged, fit.onward))
    points = np.tile(mode.point, (count, 1))
    for k in range(problem.outputs):
        deviations, _ = density.precision(mode.at, output=k).draw(count, rng)
        likelihood.split(points)[0][..., k] += deviations - deviations.mean(axis=0)
    return likelihood.variables(points)
