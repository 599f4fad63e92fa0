"""The rows that a `GLM` holds out to calibrate its test stage, on arrays and with no graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.formulas import NUMPY
from bayesdrop._numerics.spread import spread_draws
from bayesdrop._numerics.waiting import waiting
from bayesdrop._regression.drawing.centring import centred
from bayesdrop._regression.fitting.conjugate import Conjugate
from bayesdrop._regression.fitting.mode import Mode, find_mode
from bayesdrop._regression.fitting.objective import Likelihood, LogPosterior
from bayesdrop._regression.fitting.point_fit import fit_point
from bayesdrop._regression.fitting.shrinkage import heavy_tailed, shrinkage_of
from bayesdrop._regression.model.blocks import Factor, Variables
from bayesdrop._regression.model.problem import GROUP_SD_SCALE, Problem, Shrinkage
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.folds import group_folds
from bayesdrop._tuning.splits import Split, make_splits
from bayesdrop._workflow.calibration import (
    DRAWS,
    FEWEST_DRAWS,
    Calibration,
    HeldOut,
    Shift,
    by_weights,
    fit_shifts,
    one_copy,
    thinned,
)

_MOST_ROWS = 2000  # These fix a scale to within 2%, and so coverage to within a point.
_HELD_STILL = 1e-3  # the prior sd that keeps a parameter's free value where it is


@dataclass(eq=False)
class GLMStage:
    problem: Problem
    setting: Setting
    shrinkage: Shrinkage
    _spreads: dict[Any, NDArray] = field(default_factory=dict)

    @waiting("Calibrating the noise")
    def calibrate(self, draws: Variables, gaussian: bool, fit: Any = None) -> Calibration:
        """`fit` is the normal family's `Conjugate`, if it has no groups."""
        problem, is_sparse = self.problem, self.setting.prior == "sparse"
        shifts = {parameter.name: Shift(lower=parameter.floor) for parameter in self._dispersions}
        if not (shifts and (self.shrinkage.rates.any() or is_sparse)) or problem.observations < 2:
            return Calibration()
        # The closed form keeps a row's own share of the penalty, which in a small group is large.
        if problem.family.conjugate and (is_sparse or not self.setting.group_rates):
            return self._in_closed_form(draws, fit)
        few = thinned(draws, len(problem.response.y))
        some = problem.taking(is_taken := self._sample())
        if not is_sparse and len(few["w"]) >= FEWEST_DRAWS:
            likelihood = Likelihood(some, self.shrinkage.rates, gaussian)
            expected = likelihood.pointwise(problem.as_points(few))
            removed = one_copy(some.response.weights, problem.response.are_counts)
            if (log_weights := by_weights(expected, removed)) is not None:
                part = self._held_out(some, few)._replace(log_weights=log_weights)
                found = fit_shifts(shifts, [part], self._log_prior, "leave-one-out")
                # Weights flatter a predictor so wide that it must be narrowed, and folds are cheap.
                if found.spread == 1 or problem.family.conjugate:
                    return found
        if problem.family.conjugate:
            return self._in_closed_form(draws, fit)
        splits = [self._sampled(split, is_taken) for split in make_splits(problem, None)]
        parts = [self._held_out(*each) for each in self.refits(splits, draws)]
        return fit_shifts(shifts, parts, self._log_prior, "folds")

    def can_respread(self, factor: Factor) -> bool:
        return bool(self.shrinkage.rates.any()) and len(factor.labels) >= 3

    @waiting("Calibrating predictions for new groups")
    def new_group_spread(self, factor: Factor, draws: Variables, calibration: Calibration) -> Any:
        """For each draw, a factor on the predictor's spread that suits held-out groups."""
        if (key := (factor.name, len(draws["w"]), *calibration.shifts.values())) in self._spreads:
            return self._spreads[key]
        # The folds give the errors, but the spread that is scaled is the whole fit's.
        few, rng = thinned(draws, 1), np.random.default_rng(0)
        few[factor.effect] = few[factor.sd][:, None] * rng.normal(size=few[factor.effect].shape)
        is_taken, folds, weights = self._sample(), [], []
        splits = make_splits(self.problem, group_folds(factor.values))
        splits = [self._sampled(split, is_taken) for split in splits]
        for some, own in self.refits(splits, draws):
            typical = _typical(calibration.applied(own))
            at = partial(_log_density, some, {k: v[0] for k, v in typical.items()})
            h = self._h(some, own)
            sd = h.std(axis=0) * np.median(self._h(some, few).std(axis=0) / h.std(axis=0))
            folds.append((at, h.mean(axis=0), sd))
            weights.append(some.response.weights)
        groups = factor.values[np.concatenate([split.test for split in splits])]
        # The model's own prior on a group's sd keeps a handful of groups from a wild spread.
        allowed = GROUP_SD_SCALE * self.problem.family.unit(self.problem.response)
        scale = np.hypot(1, allowed / np.median(np.concatenate([sd for *_, sd in folds])))
        found = spread_draws(folds, np.concatenate(weights), groups, scale, len(draws["w"]))
        self._spreads[key] = found[:, None]
        return self._spreads[key]

    def refits(
        self, splits: list[Split], draws: Variables, count: int = DRAWS
    ) -> Iterator[tuple[Problem, Variables]]:
        """Each fold's test rows, and draws from Laplace's normal given its training rows.

        The noise stays as it is in `draws`, since at a joint mode it would be far too small.
        """
        problem, rng = replace(self.problem), np.random.default_rng(0)
        if not problem.family.conjugate:
            centres = {p.name: p.free(draws[p.name]).mean() for p in self._dispersions}
            problem.parameters = [
                replace(p, mean=centres[p.name], sd=_HELD_STILL, guess=None)
                if p.is_dispersion
                else p
                for p in self.problem.parameters
            ]
            likelihood = Likelihood(problem, self.shrinkage.rates)
        law = heavy_tailed(self.problem, self.setting) if self.setting.prior == "sparse" else None
        for split in (split for split in splits if len(split.test)):
            shrinkage = self.shrinkage
            if law:  # Its variances learn from y, so each fold fits its own.
                relative = (own := law(split.train)).relative(find_mode(own, 1e-6).point)
                shrinkage = shrinkage_of(self.problem, self.setting, relative)
            if problem.family.conjugate:
                part = replace(problem, response=replace(problem.response, weights=split.train))
                shrinkage = part.with_scales(shrinkage, fit_point(part, shrinkage).scales)
                found = Conjugate(part, shrinkage).draw(count, rng)
            else:
                found = _about_mode(likelihood, shrinkage, split.train, count, rng)
            some = self.problem.taking(np.isin(np.arange(len(split.train)), split.test))
            some.response = replace(some.response, weights=split.test_weights)
            yield some, found

    @property
    def _dispersions(self) -> list[Any]:
        return [parameter for parameter in self.problem.parameters if parameter.is_dispersion]

    def _in_closed_form(self, draws: Variables, fit: Any) -> Calibration:
        """So that leave-one-out predictive variances match the squared errors."""
        problem, sigma = self.problem, draws["sigma"]
        scales = [np.mean(draws[factor.sd] / sigma) for factor in problem.predictor.factors]
        fit = fit or Conjugate(problem, problem.with_scales(self.shrinkage, scales))
        factor = self.setting.noise * fit.calibrated_variance() / np.mean(sigma**2)
        # In units of σ²: the predictor's variance, and the whole variance that is wanted.
        own = float(np.median(fit.loo_spread()))
        whole = factor * (1 + own)
        noise, spread = (whole - own, 1.0) if own < whole / 2 else (factor, factor)
        shifts = {"sigma": Shift(float(np.log(noise)) / 2)}
        return Calibration(shifts, "leave-one-out", float(np.sqrt(spread)))

    def _sample(self) -> NDArray:
        count = len(self.problem.response.y)
        return np.random.default_rng(0).random(count) < _MOST_ROWS / count

    def _sampled(self, split: Split, is_taken: NDArray) -> Split:
        return Split(split.train, *(each[is_taken[split.test]] for each in split[1:]))

    def _h(self, some: Problem, draws: Variables) -> NDArray:
        theta = self.problem.as_points(draws)[:, : some.design.shape[1] + 1]
        return some.design.dot(theta.T).T + some.response.offset

    def _held_out(self, some: Problem, draws: Variables) -> HeldOut:
        h = self._h(some, draws)

        def log_density(moved: Any, nudge: Any) -> NDArray:
            return _log_density(some, {k: v[:, None] for k, v in moved.items()}, h + nudge)

        own = {p.argument: draws[p.argument] for p in self.problem.parameters}
        return HeldOut(own, log_density, some.response.weights, lambda: h)

    def _log_prior(self, draws: Any) -> float:
        return -sum(
            np.mean((free := p.free(draws[p.name])) + ((free - p.mean) / p.sd) ** 2 / 2)
            for p in self._dispersions
        )


def _typical(draws: Any) -> Variables:
    return {name: values.mean(axis=0, keepdims=True) for name, values in draws.items()}


def _log_density(some: Problem, variables: Any, h: NDArray) -> NDArray:
    params = {p.argument: variables[p.argument] for p in some.parameters}
    params |= {} if some.response.trials is None else {"trials": some.response.trials}
    return some.family.log_density(NUMPY, some.response.y, h, **params)


def _about_mode(
    likelihood: Likelihood, shrinkage: Shrinkage, weights: NDArray, count: int, rng: Any
) -> Variables:
    problem = likelihood.problem
    fit = fit_point(problem, shrinkage, None, likelihood, weights)
    density = LogPosterior(problem, problem.with_scales(shrinkage, fit.scales), likelihood, weights)
    density, mode = centred(density, Mode(fit.point, density(fit.point), fit.converged, fit.onward))
    points, at = np.tile(mode.point, (count, 1)), mode.at
    for k in range(problem.outputs):
        likelihood.split(points)[0][..., k] += density.precision(at, output=k).draw(count, rng)[0]
    return likelihood.variables(points)
