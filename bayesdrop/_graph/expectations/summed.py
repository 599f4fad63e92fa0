"""A Normal term's total, for samplers that need no log density by row.

With one σ the rows enter through two sums of squares, and for constant data those shrink to
sufficient statistics, so an evaluation costs nothing per row.
"""

from contextlib import suppress

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from scipy import sparse

from bayesdrop._graph.affine.analysis import AffineAnalysis, Mask
from bayesdrop._graph.affine.noise_maps import joined
from bayesdrop._graph.density import DensityTerm
from bayesdrop._graph.evaluation import (
    NotApplicable,
    as_float,
    constant_value,
    shape_of,
    substitute,
    value_inputs,
)
from bayesdrop._graph.expectations.exact import recognise
from bayesdrop._graph.expectations.links import Symbolic
from bayesdrop._kernel.laws import MASK_LAWS

# Fewer rows than this cost next to nothing, and more columns take too long to factorise.
_FEWEST_ROWS, _MOST_COLUMNS = 256, 1000
_BLOCK_ROWS = 8192


def summed_logp(term: DensityTerm) -> Variable:
    family, predictor, params, scaling = recognise(term)
    affine = term.density.affine
    if not family.conjugate or term.data is None or np.prod(shape_of(params["sigma"])) != 1:
        raise NotApplicable("it is not a Normal with one σ and constant observations")
    if getattr(scaling, "ndim", 0):
        raise NotApplicable("its rows have weights")
    xp, y, sigma = Symbolic(affine), as_float(term.data), params["sigma"].ravel()[0]
    [curve] = family.expand(xp, y, sigma).curves
    residuals = as_float(affine.at_test_stage(predictor)) + curve.shift
    with suppress(NotApplicable):
        residuals = _compressed(residuals)
    squares = (residuals**2).sum()
    for terms, weights in affine.split(predictor, term.data.shape):
        squares += pt.dot(terms.odds * (terms.matrix**2).sum(axis=0), weights**2)
    total = term.data.size * family.log_density(xp, 0.0, 0.0, sigma) + curve.weight * squares
    return pt.where(family.valid(xp, y, sigma=sigma), total, -np.inf) * scaling


def _compressed(residuals: Variable) -> Variable:
    """A short vector with the sum of squares of `residuals`, which are linear in few inputs."""
    n_rows = int(np.prod(shape_of(residuals)))
    if n_rows < _FEWEST_ROWS:
        raise NotApplicable("it has few rows")
    inputs = _short_inputs(residuals, min(n_rows // 4, _MOST_COLUMNS))
    # The analysis of masks finds what is linear in any inputs.
    leaves, offset = [], 0
    for var in inputs:
        leaf = pt.TensorType(var.dtype, shape_of(var))()
        leaves.append(Mask("", leaf, np.zeros(leaf.type.shape), MASK_LAWS["gaussian"], offset))
        offset += leaves[-1].rates.size
    linear = substitute(
        residuals, {v: leaf.variable for v, leaf in zip(inputs, leaves, strict=True)}
    )
    origin = {leaf.variable: pt.constant(leaf.rates, dtype=leaf.variable.dtype) for leaf in leaves}
    maps = AffineAnalysis(leaves).maps(linear)
    intercepts = constant_value(substitute(linear, origin))
    if not maps or intercepts is None:
        raise NotApplicable("it is not linear in short inputs")
    noise_map = joined(maps)
    columns = len(noise_map.entries)
    if columns > _MOST_COLUMNS or columns**2 > noise_map.matrix.size:
        raise NotApplicable("its statistics would be no smaller than its data")

    # QR rather than XᵀX, which would lose half the digits of a close fit.
    root = np.empty((0, columns + 1))
    for start in range(0, n_rows, _BLOCK_ROWS):
        rows = noise_map.matrix[start : start + _BLOCK_ROWS]
        rows = rows.toarray() if sparse.issparse(rows) else rows
        rows = np.c_[rows, intercepts.ravel()[start : start + _BLOCK_ROWS]]
        root = np.linalg.qr(np.r_[root, rows], mode="r")
    values = pt.concatenate([var.ravel() for var in inputs])[noise_map.entries]
    return pt.dot(root[:, :-1], noise_map.weights * values) + root[:, -1]


def _short_inputs(var: Variable, most: int) -> list[Variable]:
    """The last variables on the way to `var` that vary and have at most `most` elements."""
    wanted, found = {var}, []
    for node in reversed(list(toposort([var]))):
        for parent in value_inputs(node) if not wanted.isdisjoint(node.outputs) else ():
            if parent in wanted or parent in found or constant_value(parent) is not None:
                continue
            if not isinstance(parent, pt.TensorVariable):
                continue
            if parent.dtype.startswith("float") and np.prod(shape_of(parent)) <= most:
                found.append(parent)
            else:
                wanted.add(parent)
    return found
