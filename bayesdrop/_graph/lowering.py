"""The ordinary twin of a `pymc.dims` model, whose graphs have axes where those have named dims."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.dims.distributions import transforms as named
from pymc.dims.distributions.censored import DimCensoredRV
from pymc.distributions import transforms
from pymc.logprob.transforms import ChainedTransform
from pymc.model.fgraph import remove_view_rewrite
from pytensor.compile import optdb
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Constant, FunctionGraph, Variable, clone_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.einsum import Einsum
from pytensor.xtensor.basic import xtensor_from_tensor
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.type import XTensorVariable
from pytensor.xtensor.vectorization import XRV

from bayesdrop._graph.evaluation import constant_value, substitute
from bayesdrop._graph.observations import check_complete
from bayesdrop.exceptions import UnsupportedModelError

_PLAIN_TRANSFORMS = {
    named.LogTransform: transforms.log,
    named.LogOddsTransform: transforms.logodds,
    named.CircularTransform: transforms.circular,
}


class Lowering:
    """`model` is the twin, with the same names, dims, data and density."""

    def __init__(self, original: pm.Model) -> None:
        self.model = model = pm.Model(model=None, check_bounds=original.check_bounds)
        self._twins: dict[Variable, Variable] = {var: _data(var) for var in original.data_vars}
        for dim, length in original.dim_lengths.items():
            model.add_coord(dim, original.coords[dim], length=self.down(length))
        for var in original.data_vars:
            model.register_data_var(self._twins[var], original.named_vars_to_dims.get(var.name))
        variables = original.basic_RVs + original.deterministics + original.potentials
        for var in (out for node in toposort(variables) for out in node.outputs):
            if var in variables:
                self._twins[var] = self._register(original, var)
        place = {name: k for k, name in enumerate(original.named_vars)}
        for kind in (model.free_RVs, model.observed_RVs, model.deterministics):
            kind.sort(key=lambda var: place[var.name])

    def down(self, var: Variable, dims: Sequence[str] | None = None) -> Variable:
        """`var` in terms of the twin's variables, with an axis for each of the `dims` if given."""
        if isinstance(var, XTensorVariable) and dims is not None:
            if extra := [dim for dim in var.dims if dim not in dims]:
                raise ValueError(f"The dims {extra} are not among {list(dims)}.")
            order = [var.dims.index(dim) if dim in var.dims else "x" for dim in dims]
            return self.down(var).dimshuffle(order)
        if var in self._twins:
            return self._twins[var]
        cuts, known = {}, {}
        for leaf in ancestors([var], blockers=self._twins):
            if leaf in self._twins:
                known[tensor := self._twins[leaf].type()] = self._twins[leaf]
            elif isinstance(leaf, XTensorVariable) and leaf.owner is None:
                tensor = _data(leaf)
            else:
                continue
            is_named = isinstance(leaf, XTensorVariable)
            cuts[leaf] = xtensor_from_tensor(tensor, leaf.dims) if is_named else tensor
        [cut] = clone_replace([_values(var)], cuts, rebuild_strict=False)
        graph = FunctionGraph(outputs=[cut], copy_inputs=False)
        for step in (remove_view_rewrite, optdb.query("+lower_xtensor"), in2out(_inline_einsum)):
            step.rewrite(graph)
        return substitute(graph.outputs[0], known)

    def up(self, variables: list[Variable]) -> list[Variable]:
        """Graphs of the twin's variables, in terms of the original's."""
        back = {
            twin: twin.type.filter_variable(_values(var))
            for var, twin in self._twins.items()
            if twin is not var
        }
        # `graph_replace` may copy a mask that is both an output and a part of another output.
        for node in toposort(variables, blockers=back):
            if any(var in back for var in node.inputs):
                rebuilt = node.clone_with_new_inputs([back.get(var, var) for var in node.inputs])
                back.update(zip(node.outputs, rebuilt.outputs, strict=True))
        return [back.get(var, var) for var in variables]

    @staticmethod
    def with_dims(thinned: Variable, dims: Sequence[str]) -> Variable:
        if thinned.ndim != len(dims):
            raise ValueError(f"The mask has more axes than the dims {dims}. Use `mask_dims`.")
        return xtensor_from_tensor(thinned, dims)

    def _register(self, original: pm.Model, var: Variable) -> Variable:
        model, dims = self.model, original.named_vars_to_dims.get(var.name)
        if var not in original.basic_RVs:
            kind = pm.Potential if var in original.potentials else pm.Deterministic
            return kind(var.name, self.down(var), model=model, dims=dims)
        is_named = isinstance(var, XTensorVariable)
        rv = self._distribution(var, var.dims, var.name) if is_named else self.down(var)
        if var in original.observed_RVs:
            value = self.down(original.rvs_to_values[var])
            check_complete(var, value)
            fixed = constant_value(value)
            return model.register_rv(
                rv, var.name, observed=value if fixed is None else fixed, dims=dims
            )
        initval = original.rvs_to_initial_values[var]
        return model.register_rv(
            rv,
            var.name,
            dims=dims,
            default_transform=self._transform(original.rvs_to_transforms[var], var),
            initval=self.down(initval, dims) if isinstance(initval, Variable) else initval,
        )

    def _distribution(self, var: Variable, dims: Sequence[str], name: str) -> Variable:
        """A plain random variable, since a transposed one is not a distribution to PyMC."""
        while isinstance(var.owner.op, Transpose):
            var = var.owner.inputs[0]
        op, inputs = var.owner.op, var.owner.inputs
        if isinstance(op, DimCensoredRV):
            bounds = (self.down(bound, dims) for bound in inputs[1:3])
            return pm.Censored.dist(self._distribution(inputs[0], dims, name), *map(_bound, bounds))
        if not isinstance(op, XRV):
            raise UnsupportedModelError(
                f"The distribution of {name!r} has no ordinary form. Write that variable with "
                "`pm` instead of `pymc.dims`, on the `.values` of its parameters."
            )
        cores, own = op.core_dims
        batch = [dim for dim in dims if dim not in own]
        if (*batch, *own) != tuple(dims):
            raise UnsupportedModelError(
                f"The `dims` of {name!r} must end with its core dims {own}."
            )
        given = inputs[1 + len(op.extra_dims) :]
        lengths = {dim: n for each in given for dim, n in each.sizes.items()}
        lengths |= dict(zip(op.extra_dims, inputs[1:], strict=False))
        shared = {d: n for d, n in self.model.dim_lengths.items() if n.owner is None}
        size = [shared[dim] if dim in shared else self.down(lengths[dim]) for dim in batch]
        parameters = [
            self.down(each, (*batch, *core)) for each, core in zip(given, cores, strict=True)
        ]
        rng = pytensor.shared(np.random.default_rng())
        return op.core_op.make_node(rng, size or None, *parameters).outputs[1]

    def _transform(self, transform: Any, var: Variable) -> Any:
        if isinstance(transform, ChainedTransform):
            return ChainedTransform([self._transform(t, var) for t in transform.transform_list])
        if isinstance(transform, named.IntervalTransform):
            bounds = [_bound(self.down(b, var.dims)) for b in (transform.lower, transform.upper)]
            return transforms.Interval(bounds_fn=lambda *_: bounds)
        if isinstance(transform, named.SimplexTransform) and var.dims[-1] == transform.core_dim:
            return transforms.simplex
        if isinstance(transform, named.ZeroSumTransform):
            return transforms.ZeroSumTransform(
                [var.dims.index(d) - var.ndim for d in transform.dims]
            )
        if isinstance(transform, named.DimTransform) and type(transform) not in _PLAIN_TRANSFORMS:
            raise UnsupportedModelError(
                f"The transform of {var.name!r} has no ordinary form. Write that variable with "
                "`pm` instead of `pymc.dims`."
            )
        return _PLAIN_TRANSFORMS.get(type(transform), transform)


@node_rewriter([Einsum])
def _inline_einsum(graph: FunctionGraph, node: Any) -> list[Variable]:
    """A `dot` by name becomes one, which hides its product from the affine analysis."""
    return inline_ofg_node(node)


def _values(var: Variable) -> Variable:
    return var.values if isinstance(var, XTensorVariable) else var


def _data(var: Variable) -> Variable:
    if not isinstance(var, XTensorVariable):
        return var
    if isinstance(var, Constant):
        return pt.constant(var.data, var.name)
    return pytensor.shared(var.get_value(borrow=True), var.name, shape=var.type.shape, borrow=True)


def _bound(bound: Variable) -> Variable | None:
    value = constant_value(bound)
    return None if value is not None and np.isinf(value).all() else bound
