"""The exact expectations under JAX.

On a CPU, JAX calls the compiled kernels, which leaves it nothing to compile and is many times
faster than array operations. On an accelerator it runs `on_device`, and the data stay there.
"""

from collections.abc import Callable
from functools import partial, singledispatch
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify

from bayesdrop._graph.evaluation import perform
from bayesdrop._graph.expectations.kernel_op import CurveMean, RowMeans
from bayesdrop._graph.expectations.rowwise.quadrature_op import Quadrature, warn_of_inexact_rows
from bayesdrop._graph.expectations.softmax_op import SoftmaxGap
from bayesdrop._kernel import on_device
from bayesdrop._kernel.numba import Layout

# An Op's inputs after the rows' weights -> each row's value, and how many rows are not exact
type Means = Callable[..., tuple[Any, Any]]


@jax_funcify.register(RowMeans)
def _row_means(op: RowMeans, node: Apply, **kwargs: Any) -> Any:
    return _by_kernel(op, node) if jax.default_backend() == "cpu" else _by_arrays(op, node)


def _by_kernel(op: RowMeans, node: Apply) -> Callable[..., Any]:
    """JAX asks for the value before it says how the rows will be weighted in the gradient.

    They are nearly always weighted by their sizes, so one call finds both, on that guess.
    """
    if op.differentiate:
        return partial(_call_back, node)
    twin = op.with_gradient().make_node(node.outputs[0].type(), *node.inputs[1:])

    def forward(*inputs: Any) -> Any:
        guess = jnp.ones(len(inputs[1])) if op.sizes is None else inputs[op.sizes]
        value, *slopes, inexact = _call_back(twin, guess, *inputs[1:])
        return (value, inexact), (inputs, guess, slopes)

    def backward(kept: Any, cotangents: Any) -> Any:
        (inputs, guess, slopes), weights = kept, cotangents[0]
        factor = weights @ guess / (guess @ guess)
        slopes = lax.cond(
            jnp.allclose(weights, factor * guess, rtol=1e4 * jnp.finfo(factor).eps, atol=0),
            lambda: [factor * slope for slope in slopes],
            lambda: _call_back(twin, weights, *inputs[1:])[1:-1],
        )
        return tuple(map(dict(zip(op.continuous, slopes, strict=True)).get, range(len(inputs))))

    @jax.custom_vjp
    def means(*inputs: Any) -> tuple[Any, Any]:
        value, *_, inexact = _call_back(node, *inputs)
        return value, inexact

    means.defvjp(forward, backward)

    def run(*inputs: Any) -> tuple[Any, ...]:
        value, inexact = means(*inputs)
        return value, *(jnp.zeros_like(inputs[k]) for k in op.continuous), inexact

    return run


def _call_back(node: Apply, *inputs: Any) -> list[Any]:
    """Run a node in Python. Each array that crosses costs 50 μs, so they cross as one."""
    fixed = {k: var.data for k, var in enumerate(node.inputs) if isinstance(var, Constant)}
    sent = {k: jnp.shape(value) for k, value in enumerate(inputs) if k not in fixed}
    shapes = [*(jnp.shape(inputs[k]) for k in (1, *node.op.continuous)), ()]
    joined = jnp.concatenate([jnp.ravel(inputs[k]).astype(float) for k in sent])
    result = jax.ShapeDtypeStruct((sum(map(prod, shapes)),), joined.dtype)

    def call(joined: Any) -> np.ndarray:
        given = zip(sent, _cut(np.asarray(joined), sent.values()), strict=True)
        values = fixed | {k: value.astype(node.inputs[k].dtype) for k, value in given}
        found = perform(node, [values[k] for k in range(len(values))])
        return np.concatenate(found, axis=None, dtype=result.dtype)

    *found, inexact = _cut(
        jax.pure_callback(call, result, joined, vmap_method="sequential"), shapes
    )
    return [*found, inexact.astype(int)]


def _cut(joined: Any, shapes: Any) -> list[Any]:
    end = 0
    return [joined[end : (end := end + prod(shape))].reshape(shape) for shape in shapes]


def _by_arrays(op: RowMeans, node: Apply) -> Callable[..., Any]:
    means = _array_form(op, node)

    def run(*inputs: Any) -> tuple[Any, ...]:
        def of_continuous(*given: Any) -> Any:
            moved = dict(zip(op.continuous, given, strict=True))
            return means(*(moved.get(k, value) for k, value in enumerate(inputs) if k))

        continuous = [jnp.asarray(inputs[k]) for k in op.continuous]
        if not op.differentiate:
            value, inexact = of_continuous(*continuous)
            return value, *map(jnp.zeros_like, continuous), inexact
        value, pull_back, inexact = jax.vjp(of_continuous, *continuous, has_aux=True)
        return value, *pull_back(inputs[0]), inexact

    return run


@singledispatch
def _array_form(op: RowMeans, node: Apply) -> Means:
    raise NotImplementedError(f"{op} has no form in JAX's own operations.")


@_array_form.register
def _curve_mean(op: CurveMean, node: Apply) -> Means:
    noise_of = on_device.noise_maker(Layout(*(constant.data for constant in node.inputs[5:])))

    def means(mu: Any, variance: Any, w: Any, sizes: Any, *layout: Any) -> tuple[Any, Any]:
        noise = noise_of(mu, variance, w)
        if op.curve == "exp_gap":
            return jnp.exp(mu) * jnp.expm1(noise.log_mean_exp(jnp.ones_like(mu))), jnp.asarray(0)
        gap, inexact = _counted(*on_device.softplus_gap(noise, sizes), "a logit link")
        return gap + jax.nn.softplus(mu) if op.curve == "softplus" else gap, inexact

    return means


@_array_form.register
def _softmax_gap(op: SoftmaxGap, node: Apply) -> Means:
    classes, noise_of = op.classes, on_device.noise_maker(op.classes.layout)

    def means(sizes: Any, mu: Any, variance: Any, w: Any) -> tuple[Any, Any]:
        noise = noise_of(mu.ravel(), variance.ravel(), w)
        found = on_device.softmax_gap(noise, mu.shape[1], classes.accuracy)
        return _counted(*found, None if classes.is_checked else classes.name)

    return means


@_array_form.register
def _quadrature(op: Quadrature, node: Apply) -> Means:
    integral, formula = op.integral, op.integral.formula
    makers = [on_device.noise_maker(layout) for layout in integral.layouts]
    fixed = [k for k in range(len(formula.parameters)) if k not in integral.free]
    inputs = [formula.parameters[k] for k in (*integral.free, *fixed)] + formula.predictors
    scalar: Any
    scalar, logs = (
        jax_funcify(FunctionGraph(inputs, outputs, clone=True)) if outputs else None
        for outputs in ([formula.value], formula.components(formula.value))
    )
    # With two predictors the compiled check of the kept draws reaches larger grids than these.
    name = None if integral.is_checked and not makers[1:] else integral.name

    def means(*inputs: Any) -> tuple[Any, Any]:
        noises = [make(*inputs[3 * k : 3 * k + 3]) for k, make in enumerate(makers)]
        by_row = [jnp.broadcast_to(each, len(inputs[0])) for each in inputs[3 * len(makers) :]]
        free, others = ([by_row[k] for k in which] for which in (integral.free, fixed))
        components = logs and (lambda a, b, h: logs(*a, *b, *h))
        found = on_device.expectation(
            lambda a, b, h: scalar(*a, *b, *h)[0], noises, free, others, components
        )
        return _counted(*found, name)

    return means


def _counted(value: Any, is_exact: Any, name: str | None) -> tuple[Any, Any]:
    """With how many rows are not exact, of which it warns if given a `name`."""
    inexact = (~is_exact).sum()
    if name is not None:
        warn = partial(jax.debug.callback, partial(_warn_if_any, name))
        lax.cond(inexact > 0, warn, lambda count: None, inexact)
    return value, inexact


def _warn_if_any(name: str, count: Any) -> None:
    # Under `vmap`, JAX takes both branches of a `cond`.
    if count:
        warn_of_inexact_rows(name)
