"""Brute-force references that share no code with the package."""

import itertools

import numpy as np
import pytensor
from pymc.pytensorf import rewrite_pregrad
from scipy import special, stats

INTERPRETED = pytensor.compile.Mode("py", "minimum_compile")


def all_masks(rates):
    """Every mask of the shape of `rates`, with its probability."""
    rates = np.asarray(rates, dtype=float)
    masks = np.array(list(itertools.product([0.0, 1.0], repeat=rates.size)))
    chances = np.where(masks, 1 - rates.ravel(), rates.ravel()).prod(axis=1)
    return masks[chances > 0].reshape(-1, *rates.shape), chances[chances > 0]


def expectation(function, rates):
    """E function(m/p) over every mask."""
    masks, chances = all_masks(rates)
    return sum(
        c * function(m / (1 - np.asarray(rates))) for m, c in zip(masks, chances, strict=True)
    )


def numerical_gradient(function, x, step=1e-4):
    """Five-point differences, with the axes of `x` last."""
    x = np.asarray(x, dtype=float)
    columns = []
    for move in np.eye(x.size).reshape(x.size, *x.shape) * step:
        near, far = (function(x + k * move) - function(x - k * move) for k in (1, 2))
        columns.append((8 * near - far) / (12 * step))
    return np.moveaxis(columns, 0, -1).reshape(np.shape(columns[0]) + x.shape)


def bernoulli_loglik(y, h):
    return y * h - np.logaddexp(0, h)


def ordinal_loglik(y, h, cutpoints):
    edges = np.r_[-np.inf, cutpoints, np.inf]
    lower, upper = edges[y] - h, edges[y + 1] - h
    # Subtract in whichever tail keeps the digits.
    flip = np.where(lower > 0, -1, 1)
    return np.log(flip * (special.expit(flip * upper) - special.expit(flip * lower)))


# family -> (log-likelihood of y at the predictor h, observations, parameters)
LIKELIHOODS = {
    "normal": (
        lambda y, h, sigma: stats.norm.logpdf(y, h, sigma),
        [0.3, -1, 2, 0, 5],
        {"sigma": 0.7},
    ),
    "bernoulli": (bernoulli_loglik, [0, 1, 1, 0, 1], {}),
    "binomial": (
        lambda y, h, trials: np.log(special.comb(trials, y)) + y * h - trials * np.logaddexp(0, h),
        [0, 3, 1, 7, 2],
        {"trials": np.array([2, 3, 5, 9, 4])},
    ),
    "poisson": (lambda y, h: stats.poisson.logpmf(y, np.exp(h)), [0, 3, 1, 7, 2], {}),
    "negative_binomial": (
        lambda y, h, alpha: stats.nbinom.logpmf(y, alpha, alpha / (alpha + np.exp(h))),
        [0, 3, 1, 7, 2],
        {"alpha": 2.5},
    ),
    "gamma": (
        lambda y, h, alpha: stats.gamma.logpdf(y, alpha, scale=np.exp(h) / alpha),
        [0.3, 1, 2, 0.1, 5],
        {"alpha": 2.5},
    ),
    "exponential": (lambda y, h: stats.expon.logpdf(y, scale=np.exp(h)), [0.3, 1, 2, 0, 5], {}),
    "ordinal": (ordinal_loglik, [0, 3, 1, 2, 2], {"cutpoints": np.array([-1.0, 0.2, 1.5])}),
}


def interpreted(model, outputs):
    """A function of a point, run without compiling."""
    function = pytensor.function(
        model.value_vars, outputs, mode=INTERPRETED, on_unused_input="ignore"
    )
    return lambda point: function(*(point[var.name] for var in model.value_vars))


def rows_and_gradient(model, point, wrt="w", name="y"):
    """The log density of each row of one variable, and the gradient of their sum."""
    [rows] = model.logp(vars=[model[name]], sum=False)
    # PyMC's own densities, which serve at rate 0, rely on these rewrites in their tails.
    total = rows.sum() if getattr(model, "expectations", None) else rewrite_pregrad(rows.sum())
    gradient = pytensor.grad(total, model.rvs_to_values[model[wrt]])
    return interpreted(model, [rows, gradient])(point)


def normal_expectation(function, mean, sd):
    """E function(h) for h ~ N(mean, sd²), by the trapezoid rule."""
    grid = np.linspace(-9, 9, 181)
    weights = stats.norm.pdf(grid) * (grid[1] - grid[0])
    return sum(weight * function(mean + sd * z) for z, weight in zip(grid, weights, strict=True))
