"""The step: its correction, its tuning, its trace and its life as a PyMC step method."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special

import bayesdrop as bd
from bayesdrop._inference.chain import Chain
from bayesdrop._inference.surrogate import Surrogate
from bayesdrop._numerics.penalty import Correction
from bayesdrop.exceptions import ConvergenceWarning, UnsupportedModelError
from benchmarks.reference_posteriors import RATE, Moments, deep_network, large_logistic, regression

pytestmark = pytest.mark.usefixtures("_quadrature_from_seven_terms")
QUIET = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}


def one_weight():
    """A model with a closed form, and a dropped constant that only makes its masks noisy."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 40))
    y = rng.normal(x + 5 * z)
    precision = x @ x / 0.7 + 1 / 2.5**2
    truth = Moments(np.array([x @ (y - 5 * z) / precision]), np.array([precision**-0.5]))

    def likelihood(w):
        pm.Normal("y", x * w[0] + z * bd.Dropout("five", 5.0, 0.3), observed=y)

    return regression(likelihood, [0.3]), truth


@pytest.fixture(scope="module")
def noisy():
    model, truth = one_weight()
    steps = {
        "exact": bd.DropoutStep(model=model, expectation="exact"),
        "sampled": bd.DropoutStep(model=model, expectation="monte_carlo", n_masks=16),
    }
    return model, truth, steps


@pytest.fixture
def frozen(noisy, monkeypatch):
    """Sample with the surrogate held one posterior sd away, and return the error of the mean."""
    model, truth, steps = noisy
    monkeypatch.setattr(Surrogate, "fit_tilt", lambda self, *_: setattr(self, "tilt", 1 / truth.sd))
    monkeypatch.setattr(Chain, "_adjust", lambda *_: False)

    def run(correction, draws):
        idata = pm.sample(draws, tune=300, model=model, step=steps[correction], **QUIET)
        return Moments.of(idata).errors(truth)

    return run


@pytest.mark.parametrize(("correction", "limit"), [("exact", 0.1), ("sampled", 0.15)])
def test_the_correction_undoes_a_surrogate_one_sd_off(frozen, correction, limit):
    error, ratio = frozen(correction, 5000)
    assert error < limit
    assert abs(ratio - 1) < limit


@pytest.mark.parametrize("correction", ["exact", "sampled"])
def test_without_the_correction_it_stays_one_sd_off(frozen, monkeypatch, correction):
    monkeypatch.setattr(Surrogate, "correction", lambda *_: Correction(0.0))
    assert frozen(correction, 500)[0] == pytest.approx(1, abs=0.2)


def test_without_the_variance_term_it_misses_its_limit(frozen, monkeypatch):
    unpenalised = property(lambda self: np.exp(min(0, self.delta)))
    monkeypatch.setattr(Correction, "acceptance", unpenalised)
    assert frozen("sampled", 5000)[0] > 0.15


@pytest.mark.compiled
def test_the_tilt_keeps_acceptance_high_where_the_gaussian_approximation_is_far_off(monkeypatch):
    monkeypatch.setattr(Chain, "_adjust", lambda *_: False)  # Or ℓ itself may replace (10).
    case, gaussian_mode = large_logistic()
    # Some 1,600 effective draws put the limit on means at four Monte Carlo errors.
    idata = bd.sample(2500, tune=300, model=case.model, method="step", **QUIET | {"chains": 1})
    error, ratio = Moments.of(idata).errors(case.truth)
    assert error < 0.1
    assert abs(ratio - 1) < 0.1
    assert idata.sample_stats["accepted"].mean() > 0.6
    assert idata.sample_stats["correction"].std() > 0  # It did run on the surrogate.
    assert (idata.sample_stats["correction_variance"] == 0).all()
    assert np.max(np.abs(gaussian_mode - case.truth.mean) / case.truth.sd) > 3


@pytest.mark.compiled
def test_a_softmax_with_masks_shared_by_classes_matches_quadrature():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = np.argmax(np.outer(x, [0, 1.5, -1]) + rng.gumbel(size=(60, 3)), axis=1)
    with pm.Model() as model:
        w = bd.Dropout("w_tilde", pm.Normal("w", 0, 2.5, shape=(1, 2)), 0.3, mask_shape=(1, 1))
        logits = pm.math.concatenate([np.zeros((60, 1)), x[:, None] @ w], axis=1)
        pm.Categorical("y", logit_p=logits, observed=y)
    idata = bd.sample(
        1500, tune=500, model=model, method="step", expectation="monte_carlo", **QUIET
    )

    grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 81)] * 2), axis=-1).reshape(-1, 2)
    kept = special.log_softmax(x[:, None, None] * np.pad(grid, [(0, 0), (1, 0)]) / 0.7, axis=-1)
    # A dropped feature makes every class equally likely, whatever the weights.
    weights = special.softmax(0.7 * kept[np.arange(60), :, y].sum(0) - (grid**2).sum(1) / 12.5)
    truth = Moments(weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2))
    error, ratio = Moments.of(idata).errors(truth)
    assert error < 0.15
    assert abs(ratio - 1) < 0.15
    assert 0 < idata.sample_stats["correction_variance"].mean() < 1


@pytest.mark.compiled
def test_a_deep_network_on_fresh_masks_matches_importance_sampling():
    (model, truth), names = deep_network(), ["f", "size"]
    options = QUIET | {"method": "step", "expectation": "monte_carlo"}
    idata = bd.sample(1000, tune=600, model=model, **options)
    assert idata.sample_stats["n_masks"].min() > 0
    found, (reference, effective) = Moments.of(idata, names), truth(RATE)
    for moment in ("mean", "sd"):
        own = az.mcse(idata, var_names=names, method=moment)
        limit = 4 * np.hypot(np.r_[own["f"], own["size"]], reference.sd / np.sqrt(effective))
        assert np.all(limit < 0.4 * reference.sd)  # A chain that hardly moves must not pass.
        assert np.all(np.abs(getattr(found, moment) - getattr(reference, moment)) < limit)
    assert found.errors(truth(0.0)[0])[0] > 0.8  # The posterior without dropout is far away.


@pytest.fixture(scope="module")
def strong_and_junk():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))
    with pm.Model() as model:
        data = pm.Data("X", X)
        w = bd.Dropout("w_tilde", pm.Normal("w", 0, 2.5, shape=3), [0.3, 0.3, 0.6])
        pm.Normal("y", data @ w, 0.5, observed=rng.normal(3 * X[:, 0], 0.5))
        step = bd.DropoutStep(expectation="monte_carlo")
        return model, step, pm.sample(1000, tune=500, step=step, **QUIET)


def test_data_never_teach_the_masks(strong_and_junk):
    posterior = strong_and_junk[2].posterior
    masks, keep = posterior["w_tilde_mask"], np.array([0.7, 0.7, 0.4])
    error = masks.mean(("chain", "draw")).values - keep
    assert np.all(np.abs(error) < 4 * np.sqrt(keep * (1 - keep) / 2000))
    np.testing.assert_allclose(posterior["w_tilde"], posterior["w"].values * masks.values / keep)


@pytest.mark.compiled
def test_spawned_workers_tune_and_draw_as_one_process_does(strong_and_junk):
    model, step, alone = strong_and_junk
    options = QUIET | {"cores": 2, "mp_ctx": "spawn"}
    spawned = pm.sample(1000, tune=500, model=model, step=step, **options)
    error, ratio = Moments.of(spawned).errors(Moments.of(alone))
    assert error < 0.2
    assert abs(ratio - 1) < 0.15
    stats = spawned.sample_stats.mean("draw")
    # Untuned, the step size is under a quarter of the tuned one.
    tuned = alone.sample_stats.mean()
    assert (abs(np.log2(stats["step_size"] / tuned["step_size"])) < 1.3).all()
    assert (stats["correction_variance"] < 1).all()
    assert (stats["acceptance_rate"] > 0.6).all()
    assert not stats["diverging"].any()


@pytest.mark.parametrize("cores", [1, 2])
def test_a_correction_too_noisy_to_trust_warns(strong_and_junk, monkeypatch, cores):
    model, step, _ = strong_and_junk
    monkeypatch.setattr(step, "_settings", step._settings._replace(n_masks=16))
    with pytest.warns(ConvergenceWarning, match="too noisy to trust"):
        pm.sample(200, tune=200, model=model, step=step, **QUIET | {"cores": cores})


def test_the_progress_bar_shows_the_acceptance(strong_and_junk, capsys, monkeypatch):
    model, step, _ = strong_and_junk
    monkeypatch.setenv("COLUMNS", "200")
    pm.sample(20, tune=200, model=model, step=step, chains=1, random_seed=1)
    assert "Accept" in capsys.readouterr().out


@pytest.mark.compiled
def test_nutpie_says_that_it_cannot_use_the_step(strong_and_junk):
    model, step, _ = strong_and_junk
    with pytest.raises(ValueError, match="not assigned to another step"):
        pm.sample(model=model, step=step, nuts_sampler="nutpie")
    with pytest.raises(ValueError, match="cannot run the step"):
        bd.sample(model=model, method="step", nuts_sampler="nutpie")


def test_a_step_made_before_the_data_changed_is_refused(strong_and_junk):
    model, step, _ = strong_and_junk
    X = model["X"].get_value()
    model.set_data("X", 2 * X)
    try:
        with pytest.raises(ValueError, match="data have changed"):
            pm.sample(model=model, step=step, **QUIET)
    finally:
        model.set_data("X", X)


def test_a_discrete_latent_variable_is_refused_by_name():
    with pm.Model():
        w = bd.Dropout("w_tilde", pm.Normal("w"), 0.3)
        pm.Normal("y", w + pm.Poisson("count", 2), observed=[1.0, 2.0])
        with pytest.raises(UnsupportedModelError, match=r"'count' is discrete.*method='nuts'"):
            bd.DropoutStep()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expectation": "gaussian"}, "correction an approximation"),
        ({"expectation": "sobol"}, "expectation must be one of"),
        ({"target_accept": 80}, "target_accept"),
        ({"n_masks": 8}, "n_masks.*at least 16"),
        ({"n_masks": 100}, "n_masks.*power of two"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        bd.DropoutStep(model=one_weight()[0], **options)
