"""Checking a variable's observations, for faults that PyMC would let into its density."""

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV
from pytensor.graph import Variable
from pytensor.tensor.random.op import RandomVariable

from bayesdrop._graph.evaluation import current_value, is_random, joint_shape, shape_of, shapes_of
from bayesdrop.exceptions import UnsupportedModelError


def check_shape(rv: Variable, data: Variable) -> None:
    op = rv.owner.op
    if isinstance(op, RandomVariable) and not any(op.ndims_params):
        own, *others = shapes_of([data, *op.dist_params(rv.owner)])
    elif 1 in (own := shape_of(data)):
        # Any other distribution shows by its density whether a column was broadcast.
        others = [shape_of(pm.logp(rv, data, warn_rvs=False))]
        if np.prod(others[0]) <= np.prod(own):
            return
    else:
        return
    if (joint := joint_shape(own, *others)) is None or np.prod(joint) != np.prod(own):
        raise ValueError(
            f"The observations of {rv.name!r} have shape {own}, but its parameters have shapes "
            f"{others}. Give them one shape, with `.ravel()` for a column."
        )


def check_complete(rv: Variable, data: Variable) -> None:
    """Refuse gaps that PyMC does not impute. A density of the user's own may give them a sense."""
    if isinstance(rv.owner.op, CustomDistRV) or is_random(data):
        return
    values = current_value(data)
    if np.ma.is_masked(values) or np.isnan(values).any():
        raise missing_values(rv.name)


def missing_values(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name!r} has missing values, and under dropout each imputed one would add a penalty of "
        "its own. Drop those rows from the data."
    )
