"""A GLM as a generative PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
from scipy import sparse

from bayesdrop._builders.transforms import PartlyCentred, Standardised, Whitened
from bayesdrop._families.family import coords_of
from bayesdrop._graph.node import Dropout
from bayesdrop._graph.weighted import WeightedRV
from bayesdrop._regression.fitting.point_fit import mode_by_name
from bayesdrop._regression.model.problem import GROUP_SD_SCALE, Problem, Shrinkage
from bayesdrop._regression.precision.tall import Curvature, Tall
from bayesdrop.exceptions import UnsupportedModelError

_WIDEST_WHITENED = 400


def build_model(problem: Problem, shrinkage: Shrinkage, obs: Any) -> pm.Model:
    family, response, predictor = problem.family, problem.response, problem.predictor
    design, rows, unit = predictor.features.design, response.weights.sum(), family.unit(response)
    if not design.rows.in_memory:
        raise UnsupportedModelError(
            "A PyMC model would gather the Dask collection X. Use method='conjugate', "
            "'collapsed', or 'laplace'; or pass X.compute()."
        )
    by_class = ("class",) if family.per_class else ()
    own = Shrinkage(shrinkage.rates[: design.shape[1]], shrinkage.prior_sd[: design.shape[1] + 1])
    prior_sd, odds = own.prior_sd, own.odds
    information, start = family.information(response) / unit**2, {}
    informing = response.weights
    if family.start:  # Samplers start in the best mode, and must not jitter out of it.
        start = mode_by_name(problem, shrinkage)
        width = family.width(**{p.name: start[p.name] for p in problem.parameters})
        information, informing = width**-2, informing * _informs(problem, start, width)
    with pm.Model(coords=coords_of(problem.shapes()) | {"obs": obs}) as model:
        params = {parameter.argument: parameter.prior(pm) for parameter in problem.parameters}
        sigma, typical_sigma = (params["sigma"], unit) if family.conjugate else (1.0, 1.0)
        curvature = Curvature(design, information * informing)
        w = pm.Normal(
            "w",
            0.0,
            sigma * (prior_sd[1:, None] if by_class else prior_sd[1:]),
            dims=("feature", *by_class),
            default_transform=_whitening(curvature, odds, typical_sigma * prior_sd, bool(by_class)),
        )
        entries = design.entries if design.shared or by_class else None
        rate = design.by_entry(own.rates) if np.ptp(own.rates) else own.rates[0]
        w_tilde = Dropout("w_tilde", w, rate, mask_entries=entries)
        h = pt.dot(design.center, w) + design_times(design.matrix(), w_tilde)
        at_mean_row = pt.dot(design.mean, w)
        if predictor.offset is not None:
            h += predictor.offset
        for factor, place in zip(predictor.factors, predictor.places[1:], strict=True):
            sizes = np.bincount(factor.values, response.weights)
            sd = pm.HalfNormal(factor.sd, GROUP_SD_SCALE * unit)
            transform = PartlyCentred((information * sizes) ** -0.5, free_shift=True)
            effect = pm.Normal(
                factor.effect, 0.0, sd, dims=factor.name, default_transform=transform
            )
            at_mean_row += pt.dot(sizes / rows, effect)
            rate = shrinkage.rates[place.start - 1]
            thinned = Dropout(f"{factor.effect}_tilde", effect, rate) if rate else effect
            h += thinned[factor.values]
        intercept = pm.Normal(
            "intercept",
            problem.intercept_mean - at_mean_row,
            sigma * prior_sd[0],
            dims=by_class or None,
            default_transform=Standardised((information * rows) ** -0.5, bool(by_class)),
        )
        params |= {} if response.trials is None else {"trials": response.trials}
        data = {"observed": family.observed(response), "dims": ("obs",)}
        if response.is_weighted:
            with pm.Model(model=None):  # The family spells its variable by adding it to a model.
                plain = family.observe(pm, intercept + h, **params)
            plain.name = None
            model.register_rv(WeightedRV.wrap(plain, response.weights), "y", **data)
        else:
            family.observe(pm, intercept + h, **params, **data)
    for name, value in start.items():
        model.set_initval(model[name], value)
    return model


def _informs(problem: Problem, mode: Any, width: float) -> Any:
    """How much each row says of the coefficients there. A remote outlier says next to nothing."""
    point = problem.as_points({name: np.asarray(value)[None] for name, value in mode.items()})[0]
    h = problem.design.dot(point[: problem.design.shape[1] + 1]) + problem.response.offset
    return 1 / (1 + problem.is_remote * ((problem.response.y - h) / width) ** 2)


def _whitening(curvature: Curvature, odds: Any, prior_sd: Any, by_class: bool) -> Standardised:
    if len(odds) <= _WIDEST_WHITENED:
        return Whitened(Tall(curvature, odds, prior_sd).root[1:, 1:], by_class)
    sd = (curvature.gram_diagonal[1:] + odds * curvature.penalty[0] + prior_sd[1:] ** -2) ** -0.5
    return Standardised(sd[:, None] if by_class else sd, by_class)


def design_times(Z: Any, w: Any) -> Any:
    if sparse.issparse(Z):
        return pytensor.sparse.dot(pytensor.sparse.as_sparse_variable(sparse.csr_matrix(Z)), w)
    return pt.dot(Z, w)
