"""The exact expectation of a density term whose likelihood is one of the families."""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.variational.minibatch_rv import MinibatchRandomVariable, get_scaling
from pytensor.graph import Variable

from bayesdrop._families.family import FAMILIES, Family
from bayesdrop._graph.affine.analysis import kernel_inputs
from bayesdrop._graph.density import DensityTerm
from bayesdrop._graph.evaluation import NotApplicable, as_float, constant_value, shape_of
from bayesdrop._graph.expectations.kernel_op import curve_mean
from bayesdrop._graph.expectations.links import Symbolic
from bayesdrop._graph.weighted import WeightedRV


class Recognised(NamedTuple):
    """A density term as a family, its affine predictor, and parameters that no mask moves."""

    family: Family
    predictor: Variable
    params: dict[str, Variable]
    scaling: Any  # from `total_size`, or each row's weight


def unscaled(term: DensityTerm) -> tuple[Variable, Any]:
    """The term's own random variable, and what its log density is multiplied by."""
    if term.value is None:
        raise NotApplicable("it is a Potential")
    rv, scaling = term.variable, 1
    if isinstance(rv.owner.op, MinibatchRandomVariable):
        rv, scaling = rv.owner.inputs[0], get_scaling(rv.owner.inputs[1:], term.value.shape)
    if isinstance(rv.owner.op, WeightedRV):
        rv, scaling = rv.owner.inputs
    return rv, scaling


def recognise(term: DensityTerm) -> Recognised:
    affine, (rv, scaling) = term.density.affine, unscaled(term)
    op = rv.owner.op
    family = next(
        (f for f in FAMILIES.values() if f.read and f.distribution == getattr(op, "name", "")), None
    )
    if family is None:
        raise NotApplicable("its distribution is none of the families")
    predictor, params = family.read(Symbolic(affine), *op.dist_params(rv.owner))
    if any(map(affine.is_masked, params.values())) or not affine.is_affine(predictor):
        raise NotApplicable("masks reach it other than through one affine predictor")
    params = {name: as_float(affine.at_test_stage(value)) for name, value in params.items()}
    return Recognised(family, predictor, params, scaling)


def family_logp(term: DensityTerm, *, as_normal: bool = False) -> Variable:
    """The term's expected log density. With `as_normal` its predictor is taken as normal."""
    family, predictor, params, scaling = likelihood = recognise(term)
    affine, y, shape = term.density.affine, as_float(term.value), shape_of(term.value)
    xp, n_rows = Symbolic(affine), int(np.prod(shape))
    _check_data(term, likelihood, xp)
    parts = affine.split(predictor, shape)
    mu = as_float(affine.at_test_stage(predictor))
    expansion = family.expand(xp, y, **params)
    by_gaps = expansion.constant is None or isinstance(scaling, Variable)
    if by_gaps:
        logp = family.log_density(xp, y, mu, **params)
    else:
        logp = expansion.constant + expansion.slope * mu
    for curve in expansion.curves:
        by_row = (curve.sign * mu + curve.shift, as_float(curve.weight * scaling))
        centre, sizes = (pt.broadcast_to(values, shape).ravel() for values in by_row)
        name = f"{curve.shape}_gap" if by_gaps else curve.shape
        by_variance = as_normal or curve.shape == "square"
        variance, weights, layout = kernel_inputs(parts, n_rows, by_variance)
        if curve.shape == "square":
            mean = variance
        elif curve.shape == "exp" and not layout.rates.size:
            mean = -pt.exp(centre + variance / 2) * pt.expm1(-variance / 2)
        else:
            mean = curve_mean(name, centre, variance, curve.sign * weights, sizes, layout)
        logp += curve.weight * mean.reshape(shape)
    return pt.where(family.valid(xp, y, **params), logp, -np.inf) * scaling


def _check_data(term: DensityTerm, likelihood: Recognised, xp: Symbolic) -> None:
    """Refuse observations that no value of the free parameters could explain."""
    if term.data is None:
        return
    params = {}
    for name, value in likelihood.params.items():
        known, shape = constant_value(value), shape_of(value)
        # Positive, increasing and above any count: valid for every family's parameters.
        generous = 1e15 * np.arange(1, np.prod(shape) + 1).reshape(shape)
        params[name] = as_float(generous if known is None else known)
    valid = constant_value(likelihood.family.valid(xp, as_float(term.data), **params))
    if not np.all(valid):
        bad = np.broadcast_to(term.data, np.shape(valid))[~valid]
        raise ValueError(
            f"{term.name!r} has {bad.size} observed value(s), such as {bad.flat[0]:g}, that its "
            f"{likelihood.family.name} likelihood cannot produce. Check the data against the "
            "distribution's support and its fixed parameters."
        )
