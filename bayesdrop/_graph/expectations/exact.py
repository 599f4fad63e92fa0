"""The exact expectation of a density term whose likelihood is one of the families."""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.variational.minibatch_rv import MinibatchRandomVariable, get_scaling
from pytensor.graph import Variable

from bayesdrop._compat.pymc import printed_name
from bayesdrop._families.family import FAMILIES, Curve, Family
from bayesdrop._graph.affine.analysis import (
    AffineAnalysis,
    WeightedTerms,
    kernel_parts,
    total_variance,
)
from bayesdrop._graph.density import DensityTerm
from bayesdrop._graph.evaluation import NotApplicable, as_float, constant_value, shape_of
from bayesdrop._graph.expectations.kernel_op import curve_mean
from bayesdrop._graph.expectations.links import Symbolic
from bayesdrop._graph.weighted import WeightedRV
from bayesdrop._kernel.numba import Layout


class Recognised(NamedTuple):
    """A density term as a family, its affine predictor, and parameters that no mask moves."""

    family: Family
    predictor: Variable
    params: dict[str, Variable]
    scaling: Any  # from `total_size`, or each row's weight


def recognise(term: DensityTerm, affine: AffineAnalysis) -> Recognised:
    if term.value is None:
        raise NotApplicable("it is a Potential")
    rv, scaling = term.variable, 1
    if isinstance(rv.owner.op, MinibatchRandomVariable):
        rv, scaling = rv.owner.inputs[0], get_scaling(rv.owner.inputs[1:], term.value.shape)
    if isinstance(rv.owner.op, WeightedRV):
        rv, scaling = rv.owner.inputs
    op = rv.owner.op
    family = next(
        (f for f in FAMILIES.values() if f.read and f.distribution == getattr(op, "name", "")), None
    )
    if family is None:
        raise NotApplicable(f"its {printed_name(op)} distribution has no exact form")
    predictor, params = family.read(Symbolic(affine), *op.dist_params(rv.owner))
    for name, value in params.items():
        if affine.is_masked(value):
            raise NotApplicable(f"a mask moves its parameter {name}")
    affine.check(predictor)
    params = {name: as_float(affine.at_test_stage(value)) for name, value in params.items()}
    return Recognised(family, predictor, params, scaling)


def exact_logp(term: DensityTerm, affine: AffineAnalysis, *, as_normal: bool = False) -> Variable:
    """The term's expected log density. With `as_normal` its predictor is taken as normal."""
    family, predictor, params, scaling = likelihood = recognise(term, affine)
    xp, y, shape = Symbolic(affine), as_float(term.value), shape_of(term.value)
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
        mean = _mean(curve, centre, sizes, int(np.prod(shape)), parts, as_normal, by_gaps)
        logp += curve.weight * mean.reshape(shape)
    return pt.where(family.valid(xp, y, **params), logp, -np.inf) * scaling


def _mean(
    curve: Curve,
    centre: Variable,
    sizes: Variable,
    n_rows: int,
    parts: list[WeightedTerms],
    as_normal: bool,
    as_gap: bool,
) -> Variable:
    if as_normal or curve.shape == "square":
        exact, variance = None, total_variance(parts, n_rows)
    else:
        exact, variance = kernel_parts(parts, n_rows)
    if curve.shape == "square":
        return variance
    name = f"{curve.shape}_gap" if as_gap else curve.shape
    if exact is not None:
        weights = curve.sign * exact.weights
        return curve_mean(name, centre, variance, weights, sizes, exact.terms.layout)
    if curve.shape == "exp":
        return -pt.exp(centre + variance / 2) * pt.expm1(-variance / 2)
    return curve_mean(name, centre, variance, np.empty(0), sizes, Layout.empty(n_rows))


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
