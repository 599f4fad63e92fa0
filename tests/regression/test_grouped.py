"""Designs with factors: the eliminated form, the estimated sds and the collapsed sampler."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import bayesdrop as bd
from bayesdrop._regression.drawing import laplace_draws as laplace
from bayesdrop._regression.drawing import scale_table
from bayesdrop._regression.fitting.point_fit import fit_point
from bayesdrop._regression.precision import elimination
from bayesdrop._regression.precision.grouped import Grouped
from bayesdrop._regression.precision.tall import Curvature
from tests.builders.data import response


def crossed(seed=0, rows=40, sizes=(4, 7), **options):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": 5 + rng.normal(size=rows), "kind": np.resize(list("uvw"), rows)})
    groups = {f"f{k}": rng.permutation(np.arange(rows) % size) for k, size in enumerate(sizes)}
    y = X.x + rng.normal(size=rows) + sum(rng.normal(size=rows)[g] for g in groups.values())
    return bd.GLM(X, y, groups=groups, **{"rate": 0.3, "group_rate": {"f0": 0.2}} | options)


def written_out(glm, shrinkage, weights):
    """A and the precision Λ, densely."""
    design = glm._problem.design
    Z = design.matrix().toarray()
    A = np.c_[np.ones(len(Z)), Z - Z.mean(axis=0)]
    full = A.T * weights @ A + np.diag(shrinkage.prior_sd**-2.0)
    same_mask = design.entries[:, None] == design.entries
    full[1:, 1:] += shrinkage.odds * (Z.T * weights @ Z) * same_mask
    return A, full


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 10**6), st.lists(st.integers(1, 12), min_size=1, max_size=3), st.booleans())
def test_the_grouped_form_equals_the_dense_matrix(seed, sizes, by_pairs):
    glm, rng = crossed(seed, sizes=sizes), np.random.default_rng(seed)
    shrinkage = glm._problem.with_scales(glm._shrinkage, np.exp(rng.normal(size=len(sizes))))
    # Weights so small that the intercept's prior matters, and some of them 0.
    weights, design = 1e-3 * rng.integers(0, 3, 40), glm._problem.design
    A, full = written_out(glm, shrinkage, weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elimination, "_MOST_PAIRS", 10**6 * by_pairs)
        found = Grouped(Curvature(design, weights), shrinkage.odds, shrinkage.prior_sd)
    covariance = np.linalg.inv(full)
    np.testing.assert_allclose(found.solve(np.eye(len(full))), covariance, 1e-6, 1e-8)
    np.testing.assert_allclose(found.coefficient_variances(), np.diag(covariance), 1e-6)
    np.testing.assert_allclose(found.leverage(), np.sum(A @ covariance * A, axis=1), 1e-6)
    assert found.log_determinant == pytest.approx(np.linalg.slogdet(full)[1])
    # Draws are linear in the noise, so its length in every direction fixes their covariance.
    draws, lengths = found.draw(200, rng)
    np.testing.assert_allclose(np.sum(draws @ full * draws, axis=1), lengths, 1e-6)


def log_marginal(glm, scales, sigma):
    """Of the logs of the sds and of σ, with θ integrated out densely."""
    y = glm._problem.response.y
    shrinkage = glm._problem.with_scales(glm._shrinkage, scales)
    A, full = written_out(glm, shrinkage, np.ones(len(y)))
    target = y - y.mean()
    squares = target @ target - target @ A @ np.linalg.solve(full, A.T @ target)
    result = -np.linalg.slogdet(full)[1] / 2 - np.log(shrinkage.prior_sd).sum()
    result = result - len(y) * np.log(sigma) - squares / (2 * sigma**2)
    result += stats.invgamma.logpdf(sigma**2, 0.5, scale=0.5e-18 * y.var()) + 2 * np.log(sigma)
    for sd in np.multiply.outer(scales, sigma):
        result += np.log(sd) - (sd / (2.5 * y.std())) ** 2 / 2
    return result, np.linalg.solve(full, A.T @ target)


def test_estimated_sds_are_the_mode_of_their_marginal_density():
    glm = crossed(rows=200, sizes=(10, 25))
    best = optimize.minimize(lambda x: -log_marginal(glm, np.exp(x[:2]), np.exp(x[2]))[0], [0] * 3)
    found = fit_point(glm._problem, glm._shrinkage)
    assert found.converged
    np.testing.assert_allclose(found.scales, np.exp(best.x[:2]), rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "cheap"), [((5,), 400), ((4, 7), 400), ((4, 7), 0)])
def test_collapsed_draws_equal_quadrature(sizes, cheap, monkeypatch):
    monkeypatch.setattr(scale_table, "_CHEAP", cheap)
    glm, sigma = crossed(sizes=sizes), np.geomspace(0.5, 3, 40)
    grid = np.stack(np.meshgrid(*[np.geomspace(1e-3, 30, 32)] * len(sizes)), -1).reshape(
        -1, len(sizes)
    )
    heights, means = map(np.array, zip(*(log_marginal(glm, s, sigma) for s in grid), strict=True))
    chances = special.softmax(heights)
    wanted = {"sigma": chances.sum(0) @ sigma, "w": (chances.sum(1) @ means)[1:5]}
    wanted["f0_effect"] = (chances.sum(1) @ means)[5 : 5 + sizes[0]]
    wanted |= {f"f{k}_sd": s @ chances @ sigma for k, s in enumerate(grid.T)}
    idata = glm.fit(2000, chains=2, random_seed=0)
    assert idata.posterior.attrs["method"] == "collapsed"
    assert idata.sample_stats["accepted"].mean() > 0.6
    errors = az.mcse(idata)
    for name, value in wanted.items():
        gap = abs(idata.posterior[name].mean(("chain", "draw")) - value)
        assert np.all(gap.values < 4 * errors[name].values), name


@pytest.mark.parametrize("case", ["one group", "one row each", "the same twice", "no noise"])
def test_degenerate_factors_give_finite_draws_near_the_truth(case):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=60), np.arange(60) % 12
    y = 2 * x + rng.normal(size=12)[labels] + (case != "no noise") * 0.5 * rng.normal(size=60)
    groups = {"one group": 0 * labels, "one row each": np.arange(60)}.get(case, labels)
    groups = {"a": groups, "b": groups} if case == "the same twice" else groups
    posterior = bd.GLM(x, y, groups=groups, rate=0).fit(500, chains=2, random_seed=0).posterior
    assert all(np.isfinite(values).all() for values in posterior.data_vars.values())
    assert abs(posterior["w"].mean() - 2) < 4 * posterior["w"].std()
    if case == "the same twice":
        share = (posterior["a_sd"] > posterior["b_sd"]).values.astype(float)
        assert abs(share.mean() - 0.5) < 4 * 0.5 / np.sqrt(az.ess(share, method="mean"))


@pytest.mark.parametrize("family", ["poisson", "gamma"])
@pytest.mark.parametrize("rate", [0, 0.1])
def test_nested_laplace_agrees_with_its_own_importance_sampling(family, rate, monkeypatch):
    """With much data in each group the log ratios, which use the true density, must be flat."""
    rng, labels = np.random.default_rng(0), np.arange(1200) % 8
    x, found = rng.normal(size=1200), []
    y, _ = response(family, 1 + 0.3 * x + 0.4 * rng.normal(size=8)[labels], rng)
    monkeypatch.setattr(laplace, "pareto_draws", lambda *sizes: 200)
    monkeypatch.setattr(laplace, "report_pareto_k", lambda ratios, _: found.append(ratios) or 0.0)
    glm = bd.GLM(x, y, family=family, groups=labels, rate=rate, group_rate=rate)
    posterior = glm.fit(200, chains=1, method="laplace", random_seed=0).posterior
    assert np.std(found[0]) < 0.5
    effects = posterior["group_effect"].mean(("chain", "draw"))
    assert 0.8 < posterior["group_sd"].median() / effects.std() < 1.5
