"""The exact expectations in JAX's own operations, for an accelerator. It needs no PyTensor.

JAX needs fixed shapes. So every row is tried on a small rule of `reference`, and then a loop takes
the rows that failed, a few at a time, through each larger one. Each function returns a value for
each row, which JAX can differentiate once, and whether it is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdrop._kernel import gumbel, reference
from bayesdrop._kernel.numba import Layout
from bayesdrop._kernel.reference import DenseNoise

# The nodes of each rule, and how many rows it takes at once. First for one predictor and for two.
_LADDERS = (((18, 0), (40, 16), (256, 4), (4096, 1)), ((18, 0), (40, 16), (144, 4), (512, 1)))
_SOFTMAX_LADDER = ((48, 0), (int(gumbel.LEVELS[-1]), 16))
_FREQUENCIES_AT_ONCE, _MOST_REACH = 32, 2048
# Rounding leaves an error of about e to minus this in a softplus's gap.
_MOST_DIGITS = 32

# (free parameters, other parameters, each predictor's values), all scalars -> g
type Scalar = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]


def noise_maker(layout: Layout) -> Callable[..., DenseNoise]:
    """From (mu, variance, w), with the rows' terms padded to one length."""
    lengths = np.diff(layout.starts)
    slots = np.arange(lengths.max(initial=0))
    filled = slots < lengths[:, None]
    at = np.where(filled, layout.starts[:-1, None] + slots, 0)
    values = np.where(filled, layout.values[at], 0.0)
    columns = layout.columns[at] if len(layout.columns) else slots + 0 * at
    rates, kinds = np.unique(np.append(layout.rates[columns], 0.5), return_inverse=True)
    kinds = kinds[:-1].reshape(columns.shape)
    # A dense matrix is spared a gather, and its gradient a scatter.
    columns = columns if len(layout.columns) else slots

    def noise(mu: Any, variance: Any, w: Any) -> DenseNoise:
        # Or the compiler would spend seconds on working out whatever follows from them alone.
        matrix, which = lax.optimization_barrier((values, kinds))
        return DenseNoise(jnp, mu, variance, matrix * jnp.asarray(w)[columns], which, rates)

    return noise


def softplus_gap(noise: DenseNoise, sizes: Any = 1.0) -> tuple[Any, Any]:
    """E softplus(h) − softplus(μ), to as many digits as a product with `sizes` needs.

    This is the compiled kernel's midpoint rule. One loop runs as far as the widest row needs.
    """
    moving = noise.mu, noise.variance, noise.terms
    held, (limits, proxy), sizes = lax.stop_gradient((moving, noise.bounds(), jnp.abs(sizes)))
    digits = jnp.clip(20 + jnp.log(sizes), 20, _MOST_DIGITS)
    reach = jnp.minimum(limits.max(axis=1), jnp.sqrt(2 * digits * proxy))
    is_near = jnp.abs(held[0]) < reach + 40  # Further out a softplus is straight.
    reach = jnp.where(is_near, jnp.abs(held[0]) + reach, 0)
    # Past the cap a row takes s times the gap of h/s.
    scale = jnp.maximum(1, reach / _MOST_REACH)
    spacing = (2 * np.pi / (reach / scale + digits))[:, None]

    def part(block: Any, moving: Any) -> tuple[Any, Any]:
        mu, variance, terms = moving
        t = spacing * (block * _FREQUENCIES_AT_ONCE + np.arange(_FREQUENCIES_AT_ONCE) + 0.5)
        weights = is_near[:, None] * spacing / (t * jnp.sinh(np.pi * t))
        t /= scale[:, None]
        real, _ = replace(noise, variance=variance, terms=terms).characteristic(t, -mu)
        value = scale * (weights * (jnp.cos(t * mu[:, None]) - real)).sum(axis=1)
        return value.sum(), value

    def add(block: Any, totals: Any) -> Any:
        return jax.tree.map(jnp.add, totals, jax.grad(part, 1, has_aux=True)(block, held))

    nodes = jnp.nan_to_num((digits - 3) / np.pi / spacing[:, 0]).max()
    zeros = jax.tree.map(jnp.zeros_like, (held, held[0]))
    slopes, value = lax.fori_loop(0, (nodes // _FREQUENCIES_AT_ONCE).astype(int) + 1, add, zeros)
    is_rounded = sizes * np.exp(-_MOST_DIGITS) > 1e-6 * jnp.maximum(1, sizes * value)
    return _with_slopes(value, slopes, moving), (scale == 1) & ~is_rounded


def softmax_gap(noise: DenseNoise, classes: int, accuracy: gumbel.Accuracy) -> tuple[Any, Any]:
    """As `reference.softmax_gap`."""

    def attempt(nodes: int, moving: Any, kinds: Any) -> tuple[Any, Any]:
        mu, v, a, kinds = (x.reshape(len(x) * classes, *x.shape[2:]) for x in (*moving, kinds))
        own = DenseNoise(jnp, mu, v, a, kinds, noise.rates)
        return reference.softmax_gap(own, classes, nodes, accuracy, lax.stop_gradient)

    arrays = noise.mu, noise.variance, noise.terms, noise.kinds
    *moving, kinds = (x.reshape(len(x) // classes, classes, *x.shape[1:]) for x in arrays)
    return _refined(attempt, _SOFTMAX_LADDER, moving, kinds)


def expectation(
    g: Scalar,
    noises: list[DenseNoise],
    free: list[Any],
    others: list[Any],
    components: Scalar | None = None,
) -> tuple[Any, Any]:
    """E g, as `reference.expectation`. The `free` parameters and the `others` are by row."""
    elementwise = jax.custom_jvp(g)
    elementwise.defjvp(partial(_forward_slopes, g))
    for _ in range(1 + len(noises)):
        elementwise = jax.vmap(elementwise)
        components = components and jax.vmap(components)

    def attempt(nodes: int, moving: Any, still: Any) -> tuple[Any, Any]:
        def at(function: Any, *h: Any) -> Any:
            shape = jnp.broadcast_shapes(*(each.shape for each in h))
            by_row = jax.tree.map(lambda x: x.reshape(-1, *[1] * len(h)), (moving[1], still[1]))
            spread = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), (*by_row, list(h)))
            return function(*spread) if function else ()

        parts = zip(moving[0], still[0], noises, strict=True)
        own = [DenseNoise(jnp, mu, v, a, kinds, n.rates) for (mu, v, a), kinds, n in parts]
        density, logs = partial(at, elementwise), partial(at, components)
        return reference.expectation(density, own, nodes, lax.stop_gradient, logs)

    moving = [(noise.mu, noise.variance, noise.terms) for noise in noises], free
    still = [noise.kinds for noise in noises], others
    value, is_exact = _refined(attempt, _LADDERS[len(noises) - 1], moving, still)
    return jnp.where(jnp.isfinite(value), value, -jnp.inf), is_exact


def _refined(attempt: Any, ladder: Any, moving: Any, still: Any) -> tuple[Any, Any]:
    """``attempt(nodes, moving, still)`` on the first rule that settles each row."""

    def with_gradient(nodes: int, moving: Any, still: Any) -> tuple[Any, Any, Any]:
        """Rows are independent, so the gradient of their sum holds each row's own."""

        def total(moving: Any) -> Any:
            value, is_exact = attempt(nodes, moving, still)
            return value.sum(), (value, is_exact)

        slopes, (value, is_exact) = jax.grad(total, has_aux=True)(moving)
        return value, is_exact, slopes

    def refine(nodes: int, at_once: int, state: Any) -> Any:
        found, waiting = state
        [rows] = jnp.nonzero(waiting, size=at_once, fill_value=jnp.argmax(waiting))
        better = with_gradient(nodes, *jax.tree.map(lambda x: x[rows], arguments))
        found = jax.tree.map(lambda old, new: old.at[rows].set(new), found, better)
        return found, waiting.at[rows].set(False)

    arguments, ((fewest, _), *larger) = lax.stop_gradient((moving, still)), ladder
    found = with_gradient(fewest, *arguments)
    for rung in larger:
        start = found, ~found[1]
        found, _ = lax.while_loop(lambda state: state[1].any(), partial(refine, *rung), start)
    value, is_exact, slopes = found
    return _with_slopes(value, slopes, moving), is_exact


def _with_slopes(value: Any, slopes: Any, moving: Any) -> Any:
    """Loops cannot be differentiated in reverse, so the slopes enter through terms that equal 0."""
    for slope, x in zip(*map(jax.tree.leaves, (slopes, moving)), strict=True):
        zero = jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0)
        value += (jnp.nan_to_num(slope) * zero).reshape(len(value), -1).sum(axis=1)
    return value


def _forward_slopes(g: Scalar, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """In reverse mode a NaN in a branch that is not taken would reach the gradient."""
    slopes = jax.jacfwd(g, argnums=(0, 2))(*primals)
    pairs = zip(*map(jax.tree.leaves, (slopes, tangents[::2])), strict=True)
    return g(*primals), sum(slope * tangent for slope, tangent in pairs)
