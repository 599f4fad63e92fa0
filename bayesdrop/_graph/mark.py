"""A short description of a model, which its draws carry so that no other passes for it.

A likelihood is known by its values at one draw, and not by its graph, which the next release of a
library may build in another way.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor import scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RNGConsumerOp
from scipy import sparse

from bayesdrop._graph.evaluation import (
    current_value,
    downstream,
    is_elemwise,
    shapes_of,
    substitute,
)
from bayesdrop._graph.interpreter import AS_WRITTEN
from bayesdrop._graph.mask import SUFFIX, is_mask, parameters_of, rates_of
from bayesdrop._graph.provenance import provenance_of
from bayesdrop._stage.record import Fingerprint, NodeSetting

LIBRARIES = f"{pm.__version__} {pytensor.__version__}"
_ARITHMETIC = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Cast, ps.Identity, ps.Second)
_CHUNK, _NOISY_BITS = 2**16, 16


def fingerprint_of(model: pm.Model, posterior: xr.Dataset) -> Fingerprint:
    """Priors are left out, because nothing that is computed from the draws depends on them."""
    names = (rv.name for rv in model.free_RVs if rv.name in posterior)
    draw = {name: posterior[name].values[0, 0] for name in names}
    return Fingerprint(
        libraries=LIBRARIES,
        outlines={rv.name: outline(model, rv) for rv in model.observed_RVs},
        values={rv.name: likelihood_values(model, rv, draw) for rv in model.observed_RVs},
        draw={name: values.tolist() for name, values in draw.items()},
    )


def nodes_of(model: pm.Model) -> dict[str, NodeSetting]:
    masks = {mask.name.removesuffix(SUFFIX): mask for mask in filter(is_mask, model.free_RVs)}
    return {name: _setting(model[name], mask) for name, mask in masks.items()}


def present_and_removed_nodes(model: pm.Model) -> dict[str, NodeSetting]:
    """With those that `without_dropout` took out of it."""
    return {**provenance_of(model).removed_nodes, **nodes_of(model)}


def _setting(node: Variable, mask: Variable) -> NodeSetting:
    rates, op = np.unique(rates_of(mask)), mask.owner.op
    if not rates.any():
        return NodeSetting()
    quotients = (var for var in ancestors([node]) if is_elemwise(var, ps.TrueDiv))
    return NodeSetting(
        rate=float(f"{rates[0]:.9g}") if len(rates) == 1 else digest(rates_of(mask)),
        noise=op.noise,
        is_rescaled=any(var.owner.inputs[0] is mask for var in quotients),
    )


def outline(model: pm.Model, rv: Variable) -> str:
    """What new data and the test stage leave alone: distribution, links and parameters."""
    others = [var for var in model.basic_RVs if var is not rv]
    parts = set()
    for var in downstream(parameters_of(model), [rv]) & set(ancestors([rv], blockers=others)):
        op = var.owner.op
        if var in others:
            parts.add("" if is_mask(var) else var.name)
        elif isinstance(op, RNGConsumerOp | pm.SymbolicRandomVariable):
            parts.add(type(op).__name__)
        elif isinstance(op, Elemwise) and not isinstance(op.scalar_op, _ARITHMETIC):
            parts.add(type(op.scalar_op).__name__)
    return _hash(*sorted(parts - {""}))


def likelihood_values(model: pm.Model, rv: Variable, draw: Mapping[str, Any]) -> list[float] | None:
    """A few random sums of the rows' log densities, with the masks at their means and beside them.

    Each sum moves about as far as a typical row does. None if `draw` does not fit the model.
    """
    others = [var for var in model.basic_RVs if var is not rv]
    if not set(rv.owner.outputs).isdisjoint(others):
        return None  # It is partly missing, and has a density only together with the other part.
    parents = [var for var in ancestors([rv], blockers=others) if var in others]
    inputs, given = {}, []
    for var, shape in zip(parents, shapes_of(parents), strict=True):
        if is_mask(var):
            rates, entries = rates_of(var), np.arange(np.prod(shape)).reshape(shape)
            values = [(1 - rates) * (1 + k * rates * np.cos(entries)) for k in (0, 1)]
        elif var in model.observed_RVs:
            values = [current_value(model.rvs_to_values[var])] * 2
        elif var.name in draw and np.shape(draw[var.name]) == shape:
            values = [draw[var.name]] * 2
        else:
            return None
        inputs[var] = var.type()
        given.append([np.asarray(value, var.dtype) for value in values])
    observed = pt.as_tensor(model.rvs_to_values[rv])
    logp = pm.logp(substitute(rv, inputs), observed, warn_rvs=False)
    evaluate = pm.compile([*inputs.values()], logp, mode=AS_WRITTEN, on_unused_input="ignore")
    rows = np.ravel([evaluate(*(each[k] for each in given)) for k in (0, 1)])
    # Rounding is relative in a large value, and absolute in a small one.
    rows = np.arcsinh(np.where(np.isfinite(rows), rows, 0), dtype=float)
    squares = (np.arange(1, len(rows) + 1) % 65521) ** 2
    sums = (np.cos(squares * k % 65521) @ rows for k in (1, 2, 3, 5))
    return [float(total / np.sqrt(max(1, len(rows)))) for total in sums]


def digest(value: Any) -> str:
    """Equal for equal numbers, whatever their dtype, layout and last few bits."""
    if sparse.issparse(value):
        matrix = sparse.csr_array(value, copy=True)
        matrix.sum_duplicates()
        return _hash(*map(digest, (matrix.shape, matrix.data, matrix.indices, matrix.indptr)))
    array = np.atleast_1d(value)
    if array.dtype.kind not in "biuf":
        return ""
    hasher = hashlib.sha256(str(array.shape).encode())
    for start in range(0, len(array), step := max(1, _CHUNK * len(array) // max(1, array.size))):
        # Adding 0.0 turns -0.0 into 0.0. Another machine's BLAS may round differently.
        bits = np.add(array[start : start + step], 0.0, dtype=float, order="C").view(np.uint64)
        hasher.update((bits + 2 ** (_NOISY_BITS - 1)) >> _NOISY_BITS)
    return hasher.hexdigest()[:12]


def _hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]
