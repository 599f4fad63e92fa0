"""The dropout node, which turns θ into the thinned θ̃ = center + (θ − center)·m/p."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.graph import Variable

from bayesdrop._graph.evaluation import as_float, current_value, is_random, joint_shape, shape_of
from bayesdrop._graph.location import parent_of
from bayesdrop._graph.mask import SUFFIX, MaskRV
from bayesdrop._graph.model_graph import lowering_of
from bayesdrop._kernel.laws import MASK_LAWS, check_rate
from bayesdrop._numerics.arguments import check_choice
from bayesdrop._numerics.labels import Labelled, index_of, order_of

type Dims = tuple[str, ...]


def Dropout(
    name: str,
    x: Any,
    rate: Any,
    *,
    center: Any = None,
    noise: str = "bernoulli",
    rescale: bool = True,
    mask_shape: int | Sequence[int] | None = None,
    mask_dims: str | Sequence[str] | None = None,
    mask_entries: Any = None,
) -> Variable:
    """Add a dropout node to the enclosing model.

    The node adds two variables. The mask m is a random variable called ``{name}_mask``, whose
    entries are 0 with probability `rate` and otherwise 1. The thinned variable is a Deterministic
    called `name`, equal to center + (x − center)·m/p, where p = 1 − rate.

    Dropout averages over the mask, and never learns it from the data. So fit the model with
    `bayesdrop.sample`, or pass it through `bayesdrop.average_masks` before PyMC's own methods.

    Parameters
    ----------
    name : str
        Name of the thinned variable.
    x : tensor_like
        What to thin: weights, group effects or a network's activations.
    rate : float, array_like or pm.Data
        Probability of **dropping**, in [0, 1). It broadcasts to the mask's shape, and is never
        a random variable.
    center : tensor_like, optional
        The value that a dropped entry takes. By default it is the parent of a group effect: `mu`
        in ``pm.Normal("a", mu, tau)`` or ``mu + tau * z``, where `mu` is random. Anything that
        has no such parent drops to 0.
    noise : {"bernoulli", "gaussian"}
        A mask of zeros and ones, or normal noise with the same mean and variance.
    rescale : bool
        Whether to divide by p. The thinned variable then has mean `x`, so the model that predicts
        (the test stage) is the one without the node. If False, that model multiplies by p.
    mask_shape : int or tuple of int, optional
        The mask's shape, which broadcasts against `x`; that of `x` by default. ``(k, 1)`` drops
        whole rows of a matrix.
    mask_dims : str or tuple of str, optional
        The mask's dims. Where `x` has these dims too, they are matched by name.
    mask_entries : array_like of int or pm.Data, optional
        For each element along the first axis of `x`, which entry of a one-dimensional mask
        drops it. ``[0, 1, 1, 1]`` drops the last three together. Hold them in a `pm.Data`, with
        `mask_dims`, to predict for new elements.

    Returns
    -------
    TensorVariable
        The thinned variable, to use in place of `x`. It has named dims if `x` has, as in
        `pymc.dims`.

    Raises
    ------
    TypeError
        If there is no enclosing model, or `rate` is a random variable or not a number.
    ValueError
        If `rate` is outside [0, 1), the name is taken, or the shapes do not broadcast; or if `x`
        is a sum whose parent cannot be told from its deviation, and there is no `center`.

    See Also
    --------
    add_dropout : Add nodes to a model that is already written.
    select_rate : Choose the rate by predictive score.

    Notes
    -----
    With no `center`, a dropped entry takes its parent, which is found by these rules:

    - For ``pm.Normal("a", mu, tau)`` with a random `mu`, or another location family, it is `mu`.
    - For ``mu + tau * z``, ``alpha + gamma * u + tau * z`` or ``mu + (chol @ z).T``, it is the sum
      without its last term, which is the group's deviation.
    - For ``pm.LogNormal("a", mu, tau)`` or ``exp(mu + tau * z)``, it is ``exp(mu)``.
    - If one of these is indexed, reshaped or scaled, its parent is treated in the same way.
    - Anything else, such as regression weights or a variable with a Gamma prior, drops to 0.

    In a `pymc.dims` model, the dims of `rate`, `center` and the mask are matched to those of `x` by
    name.

    References
    ----------
    Herlau, Mørup and Schmidt, "Bayesian Dropout", arXiv:1508.02905.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model() as model:
    ...     w = pm.Normal("w", 0, 1, shape=2)
    ...     w_tilde = bd.Dropout("w_tilde", w, rate=0.3)
    ...     y = pm.Bernoulli("y", logit_p=[[1.0, 2.0]] @ w_tilde, observed=[1])
    >>> [rv.name for rv in model.free_RVs]
    ['w', 'w_tilde_mask']
    """
    model = pm.modelcontext(None)
    _check_options(model, name, noise, rescale)
    x_dims = model.named_vars_to_dims.get(x.name) if isinstance(x, Variable) else None
    dims, is_named = _known_dims(model, mask_dims), hasattr(getattr(x, "type", None), "dims")
    if is_named:  # Dims of the mask that `x` lacks enlarge it, as anywhere in `pymc.dims`.
        x_dims = (*(dim for dim in dims or () if dim not in x.dims), *x.dims)
    rate = _by_label(model, rate, dims or x_dims, "rate")
    center = _by_label(model, center, x_dims, "center")
    if lowering := lowering_of(model, [x, rate, center]):
        x, rate, center = (
            lowering.down(value, axes) if isinstance(value, Variable) else value
            for value, axes in ((x, x_dims), (rate, dims or x_dims), (center, x_dims))
        )
    x, rate = _numeric(x, "x"), _constant_rate(rate)
    origin = parent_of(x) if center is None else _numeric(center, "center")
    entries = None if mask_entries is None else _entries(mask_entries, shape_of(x))

    size = _mask_size(model, x, mask_shape, dims, entries)
    if joint_shape(shape_of(rate), _lengths(size)) != _lengths(size):
        raise ValueError(
            f"`rate` has shape {shape_of(rate)}, which does not broadcast to the mask's shape "
            f"{_lengths(size)}. Give one rate, or one for each mask entry."
        )
    mask = MaskRV.rv_op(rate, noise=noise, size=size)
    mask.owner.op.found_parent = center is None and origin is not None
    # Entries that are data follow their new values, as when new pupils join schools.
    places = mask_entries if isinstance(mask_entries, pt.TensorVariable) else entries
    factor = _aligned(mask / (1.0 - rate) if rescale else mask, x, x_dims, dims, places)
    _check_broadcast(x, factor, "mask_dims" if dims else "mask_shape")
    if origin is None:
        thinned = x * factor
    else:
        _check_broadcast(x, origin, "center")
        thinned = origin + (x - origin) * factor

    follows_x = mask_shape is None and dims is None and entries is None
    keeps_dims = is_named or shape_of(thinned) == shape_of(x)
    if lowering:
        mask, thinned = lowering.up([mask, thinned])
    if is_named:
        thinned = lowering.with_dims(thinned, x_dims)
    model.register_rv(mask, name + SUFFIX, dims=x_dims if follows_x else dims)
    return pm.Deterministic(name, thinned, dims=x_dims if keeps_dims else None)


def _check_options(model: pm.Model, name: str, noise: str, rescale: bool) -> None:
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string, as in Dropout('w_tilde', w, 0.3); got {name!r}.")
    for taken in (name, name + SUFFIX):
        if model.name_for(taken) in model.root.named_vars:
            raise ValueError(f"`name`: the model already has a variable called {taken!r}.")
    check_choice("`noise`", noise, MASK_LAWS)
    if not isinstance(rescale, bool | np.bool_):
        raise TypeError(f"`rescale` must be True or False; got {rescale!r}.")


def _by_label(model: pm.Model, values: Any, dims: Dims | None, argument: str) -> Any:
    """A Series, frame or DataArray in the order of the model's labels, for the last `dims`."""
    if not dims or index_of(values) is None:
        return values
    given = Labelled.read(values, dims)
    for axis, dim in zip(reversed(range(given.values.ndim)), reversed(dims), strict=False):
        cure = f"Give it each label of {dim!r} once, or pass an array."
        title = f"`{argument}` lacks the labels"
        given = given.take(order_of(model.coords.get(dim), given.labels[axis], title, cure), axis)
    return given.values


def _numeric(value: Any, argument: str) -> Variable:
    if isinstance(value, Variable):
        return pt.as_tensor_variable(value)
    try:
        tensor = as_float(value if isinstance(value, list | tuple) else np.asarray(value, float))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise TypeError(
            f"`{argument}` must be numbers or a model variable; got {value!r}."
        ) from error
    if not is_random(tensor) and not np.isfinite(current_value(tensor)).all():
        raise ValueError(f"`{argument}` has values that are NaN or infinite.")
    return tensor


def _constant_rate(rate: Any) -> Variable:
    if not isinstance(rate, Variable):
        return pt.constant(check_rate(rate), dtype="float64")
    if is_random(rate):
        raise TypeError(
            "`rate` must be a constant or pm.Data, not a random variable: the dropout posterior "
            "would pull it to 0. Choose it with `bd.select_rate`."
        )
    check_rate(current_value(rate))
    return as_float(rate)


def _known_dims(model: pm.Model, mask_dims: str | Sequence[str] | None) -> Dims | None:
    if mask_dims is None:
        return None
    dims = (mask_dims,) if isinstance(mask_dims, str) else tuple(mask_dims)
    if unknown := [dim for dim in dims if dim not in model.dim_lengths]:
        raise ValueError(f"`mask_dims`: {unknown} not among the dims {list(model.dim_lengths)}.")
    return dims


def _entries(mask_entries: Any, x_shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(mask_entries, Variable) and is_random(mask_entries):
        raise TypeError("`mask_entries` must be constants or pm.Data, not a random variable.")
    is_data = isinstance(mask_entries, Variable)
    entries = np.array(current_value(mask_entries) if is_data else mask_entries)
    if entries.dtype.kind not in "iu" or entries.shape != x_shape[:1] or entries.min() < 0:
        raise ValueError(
            "`mask_entries` must hold one integer, from 0 up, for each element along the first "
            f"axis of `x`, whose shape is {x_shape}."
        )
    return entries


def _mask_size(
    model: pm.Model, x: Variable, mask_shape: Any, dims: Dims | None, entries: np.ndarray | None
) -> Any:
    if mask_shape is not None:
        size = tuple(mask_shape) if np.iterable(mask_shape) else (mask_shape,)
        if not all(
            isinstance(n, Variable) or (isinstance(n, int | np.integer) and n > 0) for n in size
        ):
            raise ValueError(f"`mask_shape` must hold positive integers; got {mask_shape!r}.")
        if dims is not None and _lengths(size) != _lengths([model.dim_lengths[d] for d in dims]):
            raise ValueError(f"`mask_shape` {mask_shape} is not the shape of `mask_dims` {dims}.")
    elif dims is not None:
        size = tuple(model.dim_lengths[dim] for dim in dims)
    elif entries is not None:
        size = (int(entries.max()) + 1,)
    else:
        # Folded, so that the mask does not show as a child of `x`.
        size = constant_fold(list(x.shape), raise_not_constant=False) if x.ndim else ()
    if entries is not None and (len(size) != 1 or _lengths(size)[0] <= entries.max()):
        raise ValueError(f"`mask_entries` do not index a mask of shape {_lengths(size)}.")
    return size


def _lengths(size: Any) -> tuple[int, ...]:
    return tuple(int(current_value(n) if isinstance(n, Variable) else n) for n in size)


def _aligned(
    factor: Variable, x: Variable, x_dims: Dims | None, dims: Dims | None, entries: Any
) -> Variable:
    if entries is not None:
        return pt.shape_padright(factor[entries], x.ndim - 1)
    if dims and x_dims and set(dims) <= set(x_dims):
        return factor.dimshuffle([dims.index(dim) if dim in dims else "x" for dim in x_dims])
    return factor


def _check_broadcast(x: Variable, other: Variable, argument: str) -> None:
    if joint_shape(shape_of(x), shape_of(other)) is None:
        raise ValueError(
            f"`{argument}` gives the shape {shape_of(other)}, which does not broadcast against "
            f"the shape {shape_of(x)} of `x`."
        )
