"""The log density under fresh masks, against the model's own density and against enumeration."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import explicit_graph_inputs
from scipy import sparse

import bayesdrop as bd
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.expectations.own_masks import OwnMasks
from bayesdrop._graph.expectations.sampled import SampledTerms
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.flat import FlatDensity
from tests.oracles import INTERPRETED

N = 12
RNG = np.random.default_rng(0)
X, Y, LABELS = RNG.normal(size=(N, 3)), RNG.normal(size=N), RNG.integers(3, size=N)
SPARSE = ps.as_sparse_variable(sparse.csr_matrix(X * (RNG.random(X.shape) < 0.5)))


def thinned(name="w", shape=3, **options):
    return bd.Dropout(f"{name}_tilde", pm.Normal(name, shape=shape), 0.3, **options)


def student(mu, sigma=1.0):
    pm.StudentT("y", nu=4, mu=mu, sigma=sigma, observed=Y)


def categorical(logits):
    pm.Categorical("y", logit_p=logits, observed=LABELS)


def network():
    first = pt.tanh(X @ thinned("a", (3, 2), mask_shape=(3, 1)))
    second = pt.tanh(first @ pm.Normal("b", shape=(2, 2))) * thinned("gain", 2)
    student(second @ thinned("c", 2))


ROW_WISE = {
    "student": lambda: student(X @ thinned()),
    "elementwise": lambda: student((X * thinned(center=0.5)).sum(-1)),
    "transposed": lambda: student(pt.dot(thinned(), X.T)),
    "scale": lambda: student(X @ (w := thinned()), pt.exp(0.2 * X[:, ::-1] @ w)),
    "scalar": lambda: student(X[:, 0] * thinned()[1] ** 2),
    "indexed and dense": lambda: student((w := thinned())[LABELS] * pt.tanh(X @ w)),
    "sparse": lambda: student(ps.dot(SPARSE, thinned())),
    "softmax": lambda: categorical(X @ thinned(shape=(3, 3), mask_shape=(3, 1), center=0.1)),
    "sparse softmax": lambda: categorical(ps.dot(SPARSE, thinned(shape=(3, 3), mask_shape=(3, 1)))),
    "every weight": lambda: student(pt.tanh(X @ thinned(shape=(3, 2))).prod(axis=1)),
    "network": network,
    "ordered probit": lambda: pm.OrderedProbit(
        "y", 0.3 * X @ thinned(), np.array([-1.0, 1.0]), observed=LABELS, compute_p=False
    ),
    "mixture": lambda: pm.NormalMixture(
        "y", [0.5, 0.5], X @ thinned(shape=(3, 2), mask_shape=(3, 1)), 1.0, observed=Y
    ),
    "potential": lambda: pm.Potential("y", -0.5 * pt.abs(Y - X @ thinned()).sum() + 1),
    "latent": lambda: pm.Laplace("y", X @ thinned(), 1.0),
}
ROWS_MIX = {
    "centred": lambda: student((h := pt.tanh(X @ thinned())) - h[::-1]),
    "cumulative": lambda: student(pt.cumsum(pt.tanh(X @ thinned()))),
    "norm": lambda: pm.Potential("y", -pt.sqrt(1 + ((Y - X @ thinned()) ** 2).sum())),
    "sparse cumulative": lambda: student(pt.cumsum(pt.tanh(ps.dot(SPARSE, thinned())))),
}


def evaluator(graph, inputs):
    """A function of `inputs`, with every other input of the graph held at a value of its own."""

    def value(var):
        if var.name == "y":
            return LABELS if var.dtype == "int64" else Y
        return np.random.default_rng(list(var.name.encode())).normal(size=var.type.shape)

    others = [var for var in explicit_graph_inputs([graph]) if var not in inputs]
    function = pytensor.function([*inputs, *others], graph, mode=INTERPRETED)
    return lambda *values: function(*values, *map(value, others))


def analysed(build):
    with pm.Model() as model:
        build()
    density = MaskedDensity(model)
    [term] = density.terms
    return density, term, evaluator(term.logp, [mask.variable for mask in term.masks])


@pytest.mark.parametrize("name", [name for name in ROW_WISE if name != "potential"])
def test_each_row_is_the_models_own_under_that_rows_masks(name):
    density, term, logp = analysed(ROW_WISE[name])
    rng = np.random.default_rng(1)
    tables = {mask: 1.0 * (rng.random((N, *mask.rates.shape)) < 0.6) for mask in term.masks}
    own = OwnMasks(term.logp, density.affine)
    slots = [slot for slot in explicit_graph_inputs([own.total]) if slot in own.slots]
    values = [tables[own.slots[slot][0]].ravel()[own.slots[slot][1]] for slot in slots]
    expected = [logp(*(table[i] for table in tables.values()))[i] for i in range(N)]
    np.testing.assert_allclose(evaluator(own.total, slots)(*values), expected, rtol=1e-9)


@pytest.mark.parametrize("name", ROW_WISE | ROWS_MIX)
def test_estimates_average_to_the_enumeration(name):
    _, term, logp = analysed((ROW_WISE | ROWS_MIX)[name])
    ends = np.cumsum([mask.rates.size for mask in term.masks])
    exact = 0.0
    for bits in map(np.array, product((0.0, 1.0), repeat=ends[-1])):
        parts = zip(np.split(bits, ends[:-1]), term.masks, strict=True)
        value = logp(*(part.reshape(mask.rates.shape) for part, mask in parts)).sum()
        exact += np.where(bits, 0.7, 0.3).prod() * value
    sampled = SampledTerms([term])
    assert sampled.per_row == (name in ROW_WISE)
    masks = sampled.draw(np.random.default_rng(2), 8, batches=100)
    batches = evaluator(sampled.estimates, sampled.inputs)(*masks).reshape(100, 8).mean(axis=1)
    assert abs(batches.mean() - exact) < 4 * batches.std(ddof=1) / 10


def test_gaussian_noise_has_the_moments_of_a_mask():
    _, term, _ = analysed(lambda: student(X @ thinned(noise="gaussian")))
    [noise] = SampledTerms([term]).draw(np.random.default_rng(3), 256)
    assert noise.shape == (256, N * 3)
    np.testing.assert_allclose(noise.mean(axis=0), 0.7, atol=0.01)
    np.testing.assert_allclose(noise.var(axis=0), 0.21, atol=0.02)


def test_a_whole_model_agrees_with_its_enumerated_average():
    """Variables of several shapes and priors, a transformed latent term, and an exact term."""
    with pm.Model() as model:
        z = pm.Gamma("z", 3, 1, shape=2)
        w = thinned()
        sigma = pm.HalfNormal("sigma", 3)
        level = pm.LogNormal("level", 0.3 * X[:4] @ w, sigma)
        pm.Normal("tall", X[:4] @ w, level, observed=Y[:4])
        student(pt.tanh(X @ w) * z[0] + z[1] + pm.Laplace("a", 1, 2), sigma)
    expectations = {"level": "monte_carlo", "tall": "exact", "y": "monte_carlo"}
    flat, rng = FlatDensity(Plan(MaskedDensity(model), expectations)), np.random.default_rng(4)
    vector = 0.5 * rng.normal(size=flat.size)
    enumerated = bd.average_masks(model, expectation="enumerate")
    point = flat.unravel(vector)
    value, gradient = flat.under(flat.draw_masks(rng, 4096))(vector)
    assert value == pytest.approx(enumerated.compile_logp()(point), abs=0.02)
    np.testing.assert_allclose(gradient, enumerated.compile_dlogp()(point), atol=0.05)
