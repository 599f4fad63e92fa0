"""A model's density terms that lie downstream of a mask, as graphs of plain inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.model.fgraph import ModelFreeRV, ModelObservedRV, ModelPotential, ModelValuedVar
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle

from bayesdrop._graph.affine.analysis import AffineAnalysis, Mask
from bayesdrop._graph.evaluation import (
    constant_value,
    shape_of,
    substitute,
)
from bayesdrop._graph.indices import check_indices
from bayesdrop._graph.mask import SUFFIX
from bayesdrop._graph.model_graph import mask_outputs, named_outputs, to_graph
from bayesdrop._graph.observations import check_complete, check_shape, missing_values
from bayesdrop._kernel.laws import check_rate
from bayesdrop.exceptions import UnsupportedModelError


@dataclass(frozen=True, eq=False)
class DensityTerm:
    """One variable's log density, as a function of the masks and of the other variables."""

    density: "MaskedDensity"
    name: str
    kind: Literal["observed", "latent", "potential"]
    # The random variable on stand-ins for its parents, or the Potential's expression.
    variable: Variable
    masks: list[Mask]
    # The stand-in for its own value, and the observations if they are constant.
    value: Variable | None = None
    data: np.ndarray | None = None
    # What has been found of it, since an analysis may build a whole expectation.
    analyses: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def checked_logp(self) -> Variable:
        """Element by element, without a Jacobian. A parameter out of range raises."""
        return self.variable if self.value is None else pm.logp(self.variable, self.value)

    @cached_property
    def logp(self) -> Variable:
        return without_checks(self.checked_logp)


def without_checks(logp: Variable) -> Variable:
    """`logp` with −inf for a parameter out of range, which unlike an error can be batched."""
    graph = FunctionGraph(outputs=[logp], copy_inputs=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    return graph.outputs[0]


class MaskedDensity:
    """A frozen copy of a generative model, taken apart where masks reach its density.

    Every variable of the model appears in the terms as a stand-in: an input of the same name
    and shape, on its natural scale. A mask whose rates are all 0 is the constant 1.
    `is_checked` says that `bd.sample` will check each expectation's accuracy on the kept draws.
    """

    def __init__(self, model: pm.Model, *, is_checked: bool = False) -> None:
        self.model, self.is_checked = model, is_checked
        check_indices(model)
        for rv in model.observed_RVs:
            check_shape(rv, model.rvs_to_values[rv])
            check_complete(rv, model.rvs_to_values[rv])
        self.graph = to_graph(model, frozen=True)
        masks, self._cuts = self._find_masks()
        self.affine = AffineAnalysis(masks)
        # stand-in -> the variable of `graph` that it stands for
        self.parents = {
            _stand_in(var): var
            for var in self.graph.variables
            if isinstance(var.owner_op, ModelValuedVar | MinibatchOp)
            if isinstance(var, pt.TensorVariable) and var not in self._cuts
        }
        self._cuts |= {var: stand_in for stand_in, var in self.parents.items()}
        terms = (self._term(name, var) for name, var in named_outputs(self.graph).items())
        self.terms = [term for term in terms if term is not None]

    def on_values(self, graphs: list[Variable], model: pm.Model) -> list[Variable]:
        """`graphs` in terms of the value variables of `model`, an average of this density."""
        named = {v: model[v.name] for v in self.parents if v.name in model.named_vars}
        return model.replace_rvs_by_values([substitute(graph, named) for graph in graphs])

    def probes(self) -> Iterator[dict[Variable, Variable]]:
        """Plausible values of the stand-ins, at which the density can be examined.

        First the model's starting point; then, since flat priors start at 0, values that suit most.
        """
        first: dict = make_initial_point_fn(model=self.model, return_transformed=False)(0)
        for start in (first, {}):
            point = {}
            for stand_in, var in self.parents.items():
                shape, value = stand_in.type.shape, start.get(stand_in.name)
                if isinstance(var.owner.op, ModelObservedRV):
                    value = constant_value(var.owner.inputs[1])
                if value is None:
                    value = np.linspace(0.4, 0.7, np.prod(shape, dtype=int)).reshape(shape)
                point[stand_in] = pt.constant(np.asarray(value).astype(stand_in.dtype))
            yield point

    def _find_masks(self) -> tuple[list[Mask], dict[Variable, Variable]]:
        masks, cuts, offset = [], {}, 0
        for name, var in mask_outputs(self.graph).items():
            rv, stand_in = var.owner.inputs[0], _stand_in(var)
            label = f"rate` of `{name.removesuffix(SUFFIX)}"
            rate = check_rate(constant_value(rv.owner.inputs[2]), label)
            rates = np.array(np.broadcast_to(rate, stand_in.type.shape))
            cuts[var] = stand_in if rates.any() else pt.constant(np.ones(rates.shape))
            if rates.any():
                masks.append(Mask(name, stand_in, rates, rv.owner.op.law, offset))
                offset += rates.size
        return masks, cuts

    def _term(self, name: str, var: Variable) -> DensityTerm | None:
        op = var.owner.op
        if not isinstance(op, ModelValuedVar | ModelPotential) or name in mask_outputs(self.graph):
            return None
        variable = _with_plain_infinities(substitute(var.owner.inputs[0], self._cuts))
        if not (masks := self.affine.masks_of(variable)):
            return None
        if isinstance(op, ModelPotential):
            return DensityTerm(self, name, "potential", variable, masks)
        if isinstance(op, ModelFreeRV):
            self._check_latent(name, variable, var)
            return DensityTerm(self, name, "latent", variable, masks, self._cuts[var])
        data = constant_value(var.owner.inputs[1])
        return DensityTerm(self, name, "observed", variable, masks, self._cuts[var], data)

    def _check_latent(self, name: str, rv: Variable, marked: Variable) -> None:
        response = name.removesuffix("_unobserved")
        if response != name and f"{response}_observed" in self.model.named_vars:
            raise missing_values(response)
        transform, value = marked.owner.op.transform, marked.owner.inputs[1]
        if transform and self.affine.is_masked(transform.backward(value, *rv.owner.inputs)):
            raise UnsupportedModelError(
                f"The bounds of {name!r} depend on a dropout mask, so no value is possible under "
                "every mask. Bound it by the variable before the dropout node."
            )


def _with_plain_infinities(x: Variable) -> Variable:
    """PyMC leaves an infinite bound out of a density only if it is a bare constant."""
    padded = (v for v in ancestors([x]) if isinstance(v.owner_op, DimShuffle))
    fixed = (v for v in padded if isinstance(v.owner.inputs[0], Constant))
    values = {v: constant_value(v) for v in fixed}
    return substitute(
        x, {v: pt.constant(c) for v, c in values.items() if np.isinf(c).all() and c.size}
    )


def _stand_in(var: Variable) -> Variable:
    # An observed variable has its data's shape, whatever the shape of its parameters.
    shaped = var.owner.inputs[1] if isinstance(var.owner.op, ModelObservedRV) else var
    return pt.TensorType(var.dtype, shape_of(shaped))(var.name)
