import warnings
from functools import partial

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import bayesdrop as bd
from bayesdrop._graph.interpreter import AS_WRITTEN
from bayesdrop._routes.model.fits import prepare_fits
from bayesdrop._routes.model.template import common_template
from bayesdrop._tuning.folds import Fold, group_folds
from bayesdrop.exceptions import ApproximationWarning, UnsupportedModelError
from tests.oracles import all_masks, interpreted

rng = np.random.default_rng(0)
GROUP = np.arange(24) // 4
X = rng.normal(size=24)
Y = X + rng.normal(size=6)[GROUP] + rng.normal(size=24)
DESIGN = np.c_[X, np.eye(6)[GROUP]]
QUIET = {"random_seed": 0, "progressbar": False, "chains": 2}
LAPLACE = QUIET | {"method": "laplace"}


def grouped(rate):
    with pm.Model() as model:
        w = bd.Dropout("w_tilde", pm.Normal("w", initval=0.1), rate)
        a = bd.Dropout("a_tilde", pm.Normal("a", shape=6), rate)
        y = pm.Normal("y", pm.Data("x", X) * w + a[GROUP], observed=Y)
        pm.Deterministic("residual", y - a[GROUP])
    return model


def closed_form(rate, folds, effective_draws):
    """Each test row's score under `grouped`, and a bound on the Monte Carlo sd of their sum."""
    scores, variance = {}, 0
    for train, test in folds:
        A, B = DESIGN[train], DESIGN[test]
        covariance = np.linalg.inv(A.T @ A + np.diag(1 + rate / (1 - rate) * (A**2).sum(0)))
        mean = covariance @ A.T @ Y[train]
        own = stats.norm.logpdf(Y[test], B @ mean, np.sqrt(1 + (B @ covariance * B).sum(1)))
        draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 20_000)
        ratios = stats.norm.pdf(Y[test], draws @ B.T) / np.exp(own)
        scores |= dict(zip(test, own, strict=True))
        variance += ratios.sum(1).std() / np.sqrt(effective_draws)  # The folds share a seed.
    return scores, variance


def assert_matches(choice, folds, effective_draws):
    for rate, found in choice.table["elpd"].items():
        scores, sd = closed_form(rate, folds, effective_draws)
        assert found == pytest.approx(sum(scores.values()), abs=4 * sd)


@pytest.fixture
def compilations(monkeypatch):
    calls = []

    def counting(module, name):
        original = getattr(module, name)

        def counted(*args, **kwargs):
            if kwargs.get("mode") is not AS_WRITTEN:  # That mode only evaluates a few values.
                calls.append(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    counting(pm, "compile")
    counting(nutpie, "compile_pymc_model")
    return calls


@pytest.mark.compiled(always=True)
def test_new_groups_match_the_closed_form_with_one_compilation(compilations):
    folds = list(GroupKFold(3).split(X, Y, GROUP))
    labels = np.array(list("abcdef"))[GROUP]
    choice = bd.select_rate(
        grouped, [0, 0.2, 0.5], cv=iter(folds), groups=labels, draws=4000, cores=1, **QUIET
    )
    assert_matches(choice, folds, 4000)
    assert compilations == ["compile_pymc_model"]
    scores, _ = closed_form(0, folds, 1)
    by_group = np.bincount(GROUP, [scores[row] for row in range(24)])
    assert choice.table["se"][0] == pytest.approx(np.sqrt(6) * by_group.std(), rel=0.1)
    assert list(choice.table["unreliable"]) == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"method": "laplace"}, 1),
        ({"method": "regression_vb"}, 1),
        ({"method": "laplace", "expectation": "enumerate"}, 1),
        ({"method": "laplace", "n_jobs": 2}, 0),
    ],
)
@pytest.mark.compiled
def test_rows_in_neither_part_of_a_fold_are_left_out(options, count, compilations):
    cv = TimeSeriesSplit(3, gap=2)
    choice = bd.select_rate(
        grouped, [0, 0.6], cv=cv, draws=5000, noise="posterior", **QUIET, **options
    )
    assert_matches(choice, list(cv.split(X)), 5000)
    assert len(compilations) == count


@pytest.mark.parametrize("options", [{"method": "step"}, {"nuts_sampler": "pymc"}])
@pytest.mark.compiled
def test_a_sampler_that_cannot_be_shared_scores_the_same(options):
    folds = [(np.arange(16), np.arange(16, 24))]
    choice = bd.select_rate(grouped, [0.6], cv=folds, tune=300, cores=1, **QUIET, **options)
    assert_matches(choice, folds, 500)


def test_the_exact_kernel_is_shared_and_matches_quadrature_of_enumeration(compilations):
    hits, (train, test) = (Y > 0).astype(int), next(KFold(3).split(X))

    def build(rate):
        with pm.Model() as model:
            w = bd.Dropout("w_tilde", pm.Normal("w", 0, 2) * np.array([1, 0.5]), rate)
            pm.Bernoulli("y", logit_p=np.c_[X, X**2 - 1] @ w, observed=hits)
        return model

    choice = bd.select_rate(
        build, [0, 0.5, 0.7], cv=[(train, test)], draws=4000, cores=1, noise="posterior", **QUIET
    )
    assert len(compilations) == 1
    grid, terms = np.linspace(-10, 10, 2001), np.c_[X, (X**2 - 1) / 2] * (2 * hits - 1)[:, None]
    for rate, found in choice.table["elpd"].items():
        masks, chances = all_masks([rate, rate])
        h = grid[:, None, None] * (terms[train] @ masks.T / (1 - rate))
        weights = special.softmax(special.log_expit(h).sum(1) @ chances - grid**2 / 8)
        densities = special.expit(np.outer(grid, terms[test].sum(1)))
        ratios = (densities / (weights @ densities)).sum(1)
        sd = np.sqrt(weights @ (ratios - len(test)) ** 2 / 2000)
        assert found == pytest.approx(np.log(weights @ densities).sum(), abs=4 * sd)


def test_a_build_that_changes_more_than_the_rate_is_compiled_again(compilations):
    def build(rate):
        if rate:
            return grouped(rate)
        with pm.Model() as model:
            pm.Normal("y", DESIGN @ pm.Normal("v", shape=7), observed=Y)
        return model

    choice = bd.select_rate(build, [0, 0.2, 0.4], cv=KFold(2), draws=5000, **LAPLACE)
    assert_matches(choice, list(KFold(2).split(X)), 10_000)
    assert len(compilations) == 2


@pytest.mark.compiled
def test_a_walk_over_two_grids_matches_the_closed_form_with_one_compilation(compilations):
    with pm.Model() as model:
        h = X * pm.Normal("w") + pm.Normal("a", shape=6)[pm.Data("group", GROUP)]
        pm.Normal("y", h, observed=Y)
    grids = {"w": [0, 0.3, 0.8], "a": [0, 0.4, 0.9]}
    choice = bd.select_rate(
        model, grids, cv=2, groups="group", draws=5000, noise="posterior", **LAPLACE
    )
    assert len(compilations) == 1
    for name, search in choice.searches.items():
        for rate, found in search.table["elpd"].items():
            rates = choice.rates | {name: rate}
            by_column = np.r_[rates["w"], [rates["a"]] * 6]
            scores, sd = closed_form(by_column, group_folds(GROUP, 2), 10_000)
            assert found == pytest.approx(sum(scores.values()), abs=4 * sd)


@pytest.mark.compiled
def test_a_model_can_be_sent_to_other_processes():
    scores = [
        bd.select_rate(grouped(0.1), [0.3, 0.6], cv=2, n_jobs=n_jobs, draws=50, **LAPLACE).table
        for n_jobs in (1, 2)
    ]
    np.testing.assert_allclose(*scores, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("noise", ["loo", "posterior"])
def test_folds_score_the_calibrated_noise(noise):
    """With y = w·x + ε, the fitted σ² holds the masks' w²·rate/(1 − rate) too."""
    rng, rate = np.random.default_rng(0), 0.3
    x = rng.normal(size=1200)
    y, (train, test) = rng.normal(2 * x, 0.5), np.split(np.arange(1200), [1000])
    with pm.Model() as model:
        pm.Normal("y", x * pm.Normal("w", 0, 10), pm.HalfNormal("sigma", 10), observed=y)
    choice = bd.select_rate(model, {"w": [rate]}, cv=[(train, test)], noise=noise, **LAPLACE)

    squares, odds = x[train] @ x[train], rate / (1 - rate)
    w = x[train] @ y[train] / (squares * (1 + odds))
    fitted = np.mean((y - w * x)[train] ** 2) + odds * w**2 * squares / 1000
    gained = w / (1 - rate)
    stages = {"loo": (gained, np.mean((y - gained * x)[train] ** 2)), "posterior": (w, fitted)}
    wanted = {
        name: stats.norm.logpdf(y[test], slope * x[test], np.sqrt(variance)).sum()
        for name, (slope, variance) in stages.items()
    }
    assert wanted["loo"] - wanted["posterior"] > 30
    # Plugging in the modes errs by O(1/1000) in each of 200 rows. The mean of 2,000 draws of w has
    # an sd of 0.0007, and the score's slope in it is 230.
    assert choice.table["elpd"][rate] == pytest.approx(wanted[noise], abs=0.2 + 4 * 0.16)


def test_held_out_groups_get_the_spread_that_predict_gives_new_ones():
    rng, group = np.random.default_rng(0), np.arange(300) // 5
    y, (train, test) = rng.normal(rng.normal(0, 3, 60)[group]), np.split(np.arange(300), [200])

    def build(rows):
        with pm.Model(coords={"group": np.unique(group[rows])}) as model:
            a = pm.Normal("a", 0, pm.HalfNormal("tau", 5), dims="group")
            mu = bd.Dropout("a_tilde", a, 0.6)[pm.Data("code", group[rows])]
            pm.Normal("y", mu, observed=y[rows])
        return model

    options = QUIET | {"cores": 1, "draws": 2000, "tune": 300}
    found = bd.select_rate(build(slice(None)), [0.6], cv=[(train, test)], **options).table["elpd"]
    with build(train):
        idata, scores = bd.sample(**options), {}
        for noise in ("loo", "posterior"):
            how = {"data": {"code": range(20)}, "coords": {"group": range(40, 60)}, "noise": noise}
            sd = bd.predict(idata, random_seed=0, **how).predictions["y"].std().item()
            scores[noise] = stats.norm.logpdf(y[test], 0, sd).sum()
    assert scores["loo"] - scores["posterior"] > 30
    # Each of 20 groups' mean density has an sd of 3% or so, which its 5 rows share.
    assert found.item() == pytest.approx(scores["loo"], abs=4 * 5 * 0.03 * np.sqrt(20))


def test_a_node_above_a_latent_variable_gives_the_density_of_the_training_rows():
    def build(rate, rows=slice(None)):
        with pm.Model() as model:
            mu = bd.Dropout("mu_tilde", pm.Normal("mu"), rate)
            a = pm.LogNormal("a", mu, shape=6)
            pm.Normal("z", mu, observed=0.4)
            # PyMC must derive this density, from a graph that holds other random variables.
            pm.CustomDist("y", a[GROUP[rows]], dist=shifted, observed=Y[rows])
        return model

    rates, (train, test) = [0.0, 0.4], next(KFold(3).split(X))
    fits = prepare_fits([build(rate) for rate in rates], "y", LAPLACE | {"draws": 10})
    [refits] = {fit.args[0] for fit in fits}
    vector = np.linspace(-1, 1, 7)
    for rate, fit in zip(rates, fits, strict=True):
        with warnings.catch_warnings(action="ignore", category=ApproximationWarning):
            fit(Fold(train, test))
        averaged = bd.average_masks(build(rate, train))
        wanted = interpreted(averaged, averaged.logp())(refits.unravel(vector))
        assert refits.under([])(vector)[0] == pytest.approx(wanted)


def shifted(mu, size):
    return mu + pm.Normal.dist(size=size)


def test_a_row_may_be_a_vector():
    data = np.c_[Y, X]

    def build(rate, joint):
        with pm.Model() as model:
            mu = bd.Dropout("mu_tilde", pm.Normal("mu", shape=2), rate)
            if joint:
                pm.MvNormal("y", mu, np.eye(2), observed=data)
            else:
                pm.Normal("y", mu, observed=data)
        return model

    a, b = (bd.select_rate(partial(build, joint=j), [0.3], cv=3, **LAPLACE) for j in (True, False))
    np.testing.assert_allclose(a.table, b.table, atol=0.005)


@pytest.mark.compiled
def test_a_builder_is_scored_by_its_model():
    def build(rate):
        return bd.GLM(np.c_[X], 3 * X + Y, rate=rate, prior_scale=2.0)

    paper, gained = (
        bd.select_rate(build, [0, 0.8], cv=2, noise=noise, **LAPLACE).table["elpd"]
        for noise in ("posterior", "loo")
    )
    assert paper[0.8] < min(paper[0] - 5, gained[0.8])


def test_a_score_that_rests_on_few_draws_is_counted_and_warnings_name_their_rate():
    def build(rate):
        with pm.Model() as model:
            a = bd.Dropout("a_tilde", pm.Normal("a", 0, 100, shape=6), rate)
            pm.Normal("y", a[GROUP], 0.01, observed=Y)
            pm.StudentT("heavy", nu=0.5, shape=10)
        return model

    with pytest.warns(ApproximationWarning, match="At rate 0: .*Pareto k"):
        choice = bd.select_rate(build, [0], cv=2, groups=GROUP, draws=100, **LAPLACE)
    assert choice.table["unreliable"][0] == 24


def coupled(value, mu):
    return -((value - value.mean() - mu) ** 2)


@pytest.mark.parametrize(
    ("likelihood", "why"),
    [
        (lambda w: pm.MvNormal("y", X * w, np.eye(24), observed=Y), "one joint density"),
        (
            lambda w: pm.GaussianRandomWalk("y", w, 1, init_dist=pm.Normal.dist(), observed=Y),
            "one joint density",
        ),
        (lambda w: pm.CustomDist("y", X * w, logp=coupled, observed=Y), "other rows' values"),
        (lambda w: pm.Normal("z", pm.Normal("y", w, observed=Y), observed=X), "'z' depends on"),
    ],
)
def test_a_likelihood_that_does_not_separate_is_refused(likelihood, why):
    def build(rate):
        with pm.Model() as model:
            likelihood(bd.Dropout("w_tilde", pm.Normal("w"), rate))
        return model

    with pytest.raises(UnsupportedModelError, match=f"separates by row.*{why}"):
        bd.select_rate(build, [0.1], cv=2, var_name="y", **LAPLACE)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cv": [([0, 1], [24])]}, ValueError, "out of range"),
        ({"cv": [([0, 1], [1])]}, ValueError, "overlap"),
        ({"cv": 2, "groups": np.zeros(24)}, ValueError, "at least two groups"),
        ({"cv": 2, "groups": [None, *GROUP[1:]]}, ValueError, "1 missing labels"),
        ({"groups": GROUP}, ValueError, "pass `cv=5` too"),
        ({"cv": 2, "chain": 2}, TypeError, "takes no option 'chain'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bd.select_rate(grouped, [0.1], **arguments)


@given(st.lists(st.tuples(*[st.sampled_from([0.0, 0.3, 0.5])] * 2), min_size=1, max_size=4))
def test_a_template_equals_each_of_its_graphs(pairs):
    x = pt.dvector("x")
    # Equal numbers are one node in some graphs, and two nodes in others.
    constants = {value: pt.constant(np.full(2, value)) for value in (0.0, 0.3, 0.5)}
    template = common_template([[pt.exp(x * constants[a]) + constants[b]] for a, b in pairs])
    for k, (a, b) in enumerate(pairs):
        template.select(k)
        found = template.outputs[0].eval({x: [1.0, 2.0]}, mode="FAST_COMPILE")
        np.testing.assert_allclose(found, np.exp([a, 2 * a]) + b)


@given(st.lists(st.tuples(*[st.sampled_from([0.0, 0.3, 0.5])] * 2), min_size=2, max_size=4))
def test_a_template_admits_a_later_graph_only_if_it_can_equal_it(pairs):
    x = pt.dvector("x")
    *first, last = ([pt.exp(x * np.full(2, a)) + np.full(2, b)] for a, b in pairs)
    template, (a, b) = common_template(first), pairs[-1]
    can_equal = all(len(set(own[:-1])) > 1 or own[0] == own[-1] for own in zip(*pairs, strict=True))
    assert template.admit(last) == can_equal
    if can_equal:
        template.select(len(first))
        found = template.outputs[0].eval({x: [1.0, 2.0]}, mode="FAST_COMPILE")
        np.testing.assert_allclose(found, np.exp([a, 2 * a]) + b)


def test_graphs_that_differ_in_an_operation_or_an_index_have_no_template():
    x = pt.dvector("x")
    assert common_template([[pt.exp(x)], [pt.log(x)]]) is None
    assert common_template([[x[[0, 1]]], [x[[1, 0]]]]) is None


def far_apart(rate):
    """Groups whose sd is ten times the noise, so that few draws of a new one come near its rows."""
    with pm.Model(coords={"g": range(6)}) as model:
        a = bd.Dropout("a_tilde", pm.Normal("a", 0, 1, dims="g"), rate)
        pm.Normal("y", a[pm.Data("group", GROUP)], 0.1, observed=LEVELS[GROUP] + X / 10)
    return model


LEVELS = np.array([-2.2, -1, -0.3, 0.2, 1, 2])


def test_new_groups_are_scored_within_the_error_that_the_table_gives():
    options = LAPLACE | {"cv": 3, "groups": "group", "draws": 100}
    [row] = bd.select_rate(far_apart, [0], **options).table.itertuples()
    wanted = stats.norm.logpdf(LEVELS[GROUP] + X / 10, 0, np.hypot(1, 0.1)).sum()
    assert abs(row.elpd - wanted) < 0.1 < row.mcse < 1.5
    assert row.unreliable <= 8  # the rows of the two groups that lie 2 sds out


def test_a_fold_that_did_not_converge_is_counted(monkeypatch):
    from bayesdrop._routes.model import refits

    def stalling(*arguments):
        warnings.warn("It stalled.", bd.exceptions.ConvergenceWarning, stacklevel=1)
        return fit_normal(*arguments)

    fit_normal = refits.fit_normal
    monkeypatch.setattr(refits, "fit_normal", stalling)
    with pytest.warns(bd.exceptions.ConvergenceWarning, match="At rate 0: It stalled"):
        table = bd.select_rate(grouped, [0], cv=3, **LAPLACE).table
    assert table["unconverged"].tolist() == [3]
