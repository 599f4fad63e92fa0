"""The mask: a random variable that can be drawn but has no density for data to act on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Model, Normal
from pymc.pytensorf import normalize_rng_param
from pytensor.graph import Variable
from pytensor.tensor.random.utils import normalize_size_param

from bayesdrop._compat.pymc import NamedRV, register_logp, register_support_point
from bayesdrop._graph.evaluation import current_value
from bayesdrop._kernel.laws import MASK_LAWS, MaskLaw
from bayesdrop.exceptions import UnaveragedMaskError

# The mask of the node `name` is called `name + SUFFIX`.
SUFFIX = "_mask"


class MaskRV(NamedRV):
    name, label = "dropout_mask", "DropoutMask"
    extended_signature = "[rng],[size],()->[rng],()"
    noise: str
    found_parent = False  # whether its node drops to a parent that it was not given

    @classmethod
    def rv_op(cls, rate: Any, *, noise: str, size: Any, rng: Any = None) -> Variable:
        rate = pt.as_tensor(rate)
        inputs = [normalize_rng_param(rng), normalize_size_param(size), rate]
        next_rng, uniform = pt.random.uniform(size=inputs[1], rng=inputs[0], return_next_rng=True)
        draws = MASK_LAWS[noise].quantile(uniform, rate, pt)
        op = cls(inputs=inputs, outputs=[next_rng, pt.specify_shape(draws, uniform.type.shape)])
        op.noise = noise
        return op(*inputs)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Variable:
        return self.rv_op(*args, noise=self.noise, **kwargs)

    @property
    def law(self) -> MaskLaw:
        return MASK_LAWS[self.noise]


def is_mask(var: Variable) -> bool:
    return isinstance(var.owner_op, MaskRV)


def parameters_of(model: Model) -> list[Variable]:
    """The free variables, less the masks."""
    return [rv for rv in model.free_RVs if not is_mask(rv)]


def is_coefficient(model: Model, name: str) -> bool:
    """Whether this free variable ranges over the whole line, and so is no scale or share."""
    rv = model[name]
    is_free = model.rvs_to_transforms[rv] is None or isinstance(rv.owner.op, Normal)
    return is_free and rv.dtype.startswith("float")


def rates_of(mask: Variable) -> np.ndarray:
    return np.asarray(current_value(mask.owner.inputs[2]))


def node_names(variables: Iterable[Variable]) -> set[str]:
    """The name of each mask among the variables, and that of its thinned variable."""
    return {n for v in filter(is_mask, variables) for n in (v.name, v.name.removesuffix(SUFFIX))}


def mask_mean(mask: Variable) -> Variable:
    """The value that a mask takes at the test stage."""
    _, size, rate = mask.owner.inputs
    return mask.type.filter_variable(pt.alloc(1.0 - rate, *(size[i] for i in range(mask.ndim))))


@register_support_point(MaskRV)
def _keep_everything(op: MaskRV, rv: Variable, rng: Any, size: Any, rate: Any) -> Variable:
    return pt.ones([size[i] for i in range(rv.ndim)])


@register_logp(MaskRV)
def _refuse_density(op: MaskRV, values: Any, *inputs: Any, **kwargs: Any) -> Variable:
    # Every PyMC sampler and optimiser passes through here, which a step's competence does not.
    raise UnaveragedMaskError(
        f"This model has the dropout mask {values[0].name!r}. PyMC's own inference would let the "
        "data teach it, and return a posterior that is not the dropout posterior. Call "
        "`bd.sample()` instead, or pass `model=bd.average_masks(model)` to `pm.sample`, `pm.fit` "
        "or `pm.find_MAP`. After the fit, call `bd.compute_log_likelihood` and "
        "`bd.compute_log_prior` in place of PyMC's. To learn the mask on purpose, use "
        "`bd.learn_masks(model)`."
    )
