"""A short description of a model, which its draws carry so that no other passes for it."""

import hashlib
import re
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor import scalar as ps
from pytensor.compile import SharedVariable, ViewOp
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import SpecifyShape
from scipy import sparse

from bayesdrop._graph.evaluation import current_value, downstream, is_elemwise, value_inputs
from bayesdrop._graph.mask import SUFFIX, is_mask

NO_DROPOUT = "rate 0"
UNSCALED = ", not rescaled"
_ARITHMETIC = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Cast, ps.Identity, ps.Second)
_CHUNK, _NOISY_BITS = 2**16, 16


def mark_of(model: pm.Model) -> dict[str, Any]:
    """The nodes, and each observed variable in outline and in full. Priors are left out,
    because nothing that is computed from the draws depends on them."""
    versions = (".".join(library.__version__.split(".")[:2]) for library in (pm, pytensor))
    return {
        "nodes": nodes_of(model),
        "libraries": " ".join(versions),
        "outlines": {rv.name: outline(model, rv) for rv in model.observed_RVs},
        "likelihoods": {rv.name: _likelihood(model, rv) for rv in model.observed_RVs},
    }


def nodes_of(model: pm.Model) -> dict[str, str]:
    """Each dropout node's settings, in words."""
    nodes = {}
    for mask in filter(is_mask, model.free_RVs):
        name, rates = mask.name.removesuffix(SUFFIX), np.unique(_rates(mask))
        words = f"rate {rates[0]:.9g}" if len(rates) == 1 else f"rates #{digest(_rates(mask))}"
        if rates.any():
            quotients = (v for v in ancestors([model[name]]) if is_elemwise(v, ps.TrueDiv))
            words += "" if mask.owner.op.law.two_point else f", {mask.owner.op.noise} noise"
            words += "" if any(v.owner.inputs[0] is mask for v in quotients) else UNSCALED
        nodes[name] = words
    return nodes


def _rates(mask: Variable) -> np.ndarray:
    return np.asarray(current_value(mask.owner.inputs[2]))


def outline(model: pm.Model, rv: Variable) -> str:
    """What new data and the test stage leave alone: distribution, links and parameters."""
    free = [var for var in model.free_RVs if not is_mask(var)]
    others = [var for var in model.basic_RVs if var is not rv]
    parts = set()
    for var in downstream(free, [rv]) & set(ancestors([rv], blockers=others)):
        op = var.owner.op
        if var in others:
            parts.add("" if is_mask(var) else var.name)
        elif isinstance(op, RNGConsumerOp | pm.SymbolicRandomVariable):
            parts.add(type(op).__name__)
        elif isinstance(op, Elemwise) and not isinstance(op.scalar_op, _ARITHMETIC):
            parts.add(type(op.scalar_op).__name__)
    return _hash(*sorted(parts - {""}))


def _likelihood(model: pm.Model, rv: Variable) -> str:
    """A digest of every operation and number between the free variables and the observations."""
    found = {var: _hash(var.name) for var in model.free_RVs}

    def read(var: Variable) -> str:
        if var not in found:
            value = var.get_value(borrow=True) if isinstance(var, SharedVariable) else None
            found[var] = digest(var.data if isinstance(var, Constant) else value)
        return found[var]

    outputs = [rv, model.rvs_to_values[rv]]
    for node in toposort(outputs, blockers=model.free_RVs):
        out, inputs = node.outputs[0], list(value_inputs(node))
        if any(var in model.free_RVs for var in node.outputs):
            continue
        if isinstance(node.op, ViewOp | SpecifyShape) or is_elemwise(out, ps.Identity, ps.Cast):
            found[out] = read(inputs[0])
            continue
        if getattr(node.op, "ndims_params", None) is not None:
            inputs = node.op.dist_params(node)
        parts = [read(var) for var in inputs]
        parts = sorted(parts) if is_elemwise(out, ps.Add, ps.Mul) else parts
        label = re.sub("0x[0-9a-f]+", "", str(node.op))
        found |= {var: _hash(label, str(var.index), *parts) for var in node.outputs}
    return _hash(*map(read, outputs))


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
