"""The exact expectations under JAX, through the plain array reference.

JAX needs fixed shapes. So every row is tried on a small rule, and then a loop takes the rows that
failed, a few at a time, through each larger one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.graph import Apply, FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify

from bayesdrop._graph.expectations.kernel_op import CurveMean, RowMeans
from bayesdrop._graph.expectations.rowwise.quadrature_op import Quadrature, warn_of_inexact_rows
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.reference import DenseNoise, expectation

# For one predictor and for two: the nodes of each rule, and how many rows it takes at once.
_LADDERS = (((18, 0), (40, 16), (256, 4), (4096, 1)), ((18, 0), (40, 16), (144, 4), (512, 1)))

# (free parameters, other parameters, each predictor's values), all scalars -> g
type Scalar = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]


@jax_funcify.register(CurveMean)
def _curve_mean(op: CurveMean, node: Apply, **kwargs: Any) -> Any:
    noise_of = _noise_maker(Layout(*(constant.data for constant in node.inputs[5:])))

    def gap(free: Any, others: Any, h: Any) -> Any:
        return others[0] * (jax.nn.softplus(h[0]) - others[1])

    def means(mu: Any, variance: Any, w: Any, sizes: Any, *layout: Any) -> tuple[Any, Any]:
        noise = noise_of(mu, variance, w)
        if op.curve == "exp_gap":
            return jnp.exp(mu) * jnp.expm1(noise.log_mean_exp(jnp.ones_like(mu))), jnp.asarray(0)
        # The tolerance holds for the curve as it will be multiplied.
        size, at_mu = lax.stop_gradient((jnp.maximum(1, jnp.abs(sizes)), jax.nn.softplus(mu)))
        value, inexact = _refined(gap, [noise], [], [size, at_mu], "a logit link")
        value = value / size + at_mu
        return value if op.curve == "softplus" else value - jax.nn.softplus(mu), inexact

    return _as_op(op, means)


@jax_funcify.register(Quadrature)
def _quadrature(op: Quadrature, node: Apply, **kwargs: Any) -> Any:
    integral, formula = op.integral, op.integral.formula
    makers = [_noise_maker(layout) for layout in integral.layouts]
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
        return _refined(
            lambda a, b, h: scalar(*a, *b, *h)[0], noises, free, others, name, components
        )

    return _as_op(op, means)


def _as_op(op: RowMeans, means: Callable[..., tuple[Any, Any]]) -> Callable[..., Any]:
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


def _noise_maker(layout: Layout) -> Callable[..., DenseNoise]:
    """From (mu, variance, w), with the rows' terms padded to one length."""
    lengths = np.diff(layout.starts)
    slots = np.arange(lengths.max(initial=0))
    filled = slots < lengths[:, None]
    at = np.where(filled, layout.starts[:-1, None] + slots, 0)
    values = np.where(filled, layout.values[at], 0.0)
    columns = layout.columns[at] if len(layout.columns) else slots + 0 * at
    rates, kinds = np.unique(np.append(layout.rates[columns], 0.5), return_inverse=True)
    kinds = kinds[:-1].reshape(columns.shape)
    return lambda mu, variance, w: DenseNoise(
        jnp, mu, variance, values * jnp.asarray(w)[columns], jnp.asarray(kinds), rates
    )


def _refined(
    g: Scalar,
    noises: list[DenseNoise],
    free: list[Any],
    others: list[Any],
    name: str | None,
    components: Scalar | None = None,
) -> tuple[Any, Any]:
    """E g by row, and how many rows are not exact, of which it warns if given a `name`."""
    elementwise = jax.custom_jvp(g)
    elementwise.defjvp(partial(_forward_slopes, g))
    for _ in range(1 + len(noises)):
        elementwise = jax.vmap(elementwise)
        components = components and jax.vmap(components)

    def attempt(nodes: int, moving: Any, still: Any) -> tuple[Any, Any, Any]:
        """Rows are independent, so the gradient of their sum holds each row's own."""

        def total(moving: Any) -> Any:
            def at(function: Any, *h: Any) -> Any:
                shape = jnp.broadcast_shapes(*(each.shape for each in h))
                by_row = jax.tree.map(lambda x: x.reshape(-1, *[1] * len(h)), (moving[1], still[1]))
                spread = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), (*by_row, list(h)))
                return function(*spread) if function else ()

            parts = zip(moving[0], still[0], noises, strict=True)
            own = [DenseNoise(jnp, mu, v, a, kinds, n.rates) for (mu, v, a), kinds, n in parts]
            density, logs = partial(at, elementwise), partial(at, components)
            value, is_exact = expectation(density, own, nodes, lax.stop_gradient, logs)
            return value.sum(), (value, is_exact)

        slopes, (value, is_exact) = jax.grad(total, has_aux=True)(moving)
        return value, is_exact, slopes

    def refine(nodes: int, at_once: int, arguments: Any, state: Any) -> Any:
        found, waiting = state
        [rows] = jnp.nonzero(waiting, size=at_once, fill_value=jnp.argmax(waiting))
        better = attempt(nodes, *jax.tree.map(lambda x: x[rows], arguments))
        found = jax.tree.map(lambda old, new: old.at[rows].set(new), found, better)
        return found, waiting.at[rows].set(False)

    moving = [(noise.mu, noise.variance, noise.terms) for noise in noises], free
    arguments = lax.stop_gradient((moving, ([noise.kinds for noise in noises], others)))
    (fewest, _), *larger = _LADDERS[len(noises) - 1]
    found = attempt(fewest, *arguments)
    for nodes, at_once in larger:
        step = partial(refine, nodes, at_once, arguments)
        found, _ = lax.while_loop(lambda state: state[1].any(), step, (found, ~found[1]))
    value, is_exact, slopes = found
    inexact = (~is_exact).sum()
    if name is not None:
        warn = partial(jax.debug.callback, partial(_warn_if_any, name))
        lax.cond(inexact > 0, warn, lambda count: None, inexact)
    # Loops cannot be differentiated in reverse, so the slopes enter through terms that equal 0.
    is_finite = jnp.isfinite(value)
    for slope, x, held in zip(*map(jax.tree.leaves, (slopes, moving, arguments[0])), strict=True):
        value += (jnp.nan_to_num(slope) * (x - held)).reshape(len(value), -1).sum(axis=1)
    return jnp.where(is_finite, value, -jnp.inf), inexact


def _warn_if_any(name: str, count: Any) -> None:
    # Under `vmap`, JAX takes both branches of a `cond`.
    if count:
        warn_of_inexact_rows(name)


def _forward_slopes(g: Scalar, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """In reverse mode a NaN in a branch that is not taken would reach the gradient."""
    slopes = jax.jacfwd(g, argnums=(0, 2))(*primals)
    pairs = zip(*map(jax.tree.leaves, (slopes, tangents[::2])), strict=True)
    return g(*primals), sum(slope * tangent for slope, tangent in pairs)
