import numpy as np
import pytest
from scipy import special

from bayesdrop._numerics.multivariate_normal import Normal, SinglePrecisionNormal
from bayesdrop._numerics.split_hmc import Estimate, SplitHMC, calibrate, fit_to_bulk

SHAPES = np.array([3.0, 20.0])


def log_gammas(x):
    return SHAPES @ x - np.exp(x).sum(), SHAPES - np.exp(x)


@pytest.mark.parametrize("steps", [1, 3])
def test_draws_are_exact_around_a_normal_of_the_wrong_place_and_size(steps):
    mean, sd = special.digamma(SHAPES), special.polygamma(1, SHAPES) ** 0.5
    sampler = SplitHMC(log_gammas, Normal(mean + sd, sd * [1.2, 0.7]), steps)
    rng, draws = np.random.default_rng(0), []
    state = sampler.first_state(rng)
    for _ in range(20_000):
        state, _ = sampler.move(state, rng)
        draws.append(state.point)
    np.testing.assert_allclose((np.mean(draws, axis=0) - mean) / sd, 0, atol=0.05)
    np.testing.assert_allclose(np.std(draws, axis=0) / sd, 1, atol=0.05)


def test_one_step_is_exact_for_a_normal_that_is_only_off_centre():
    sampler = SplitHMC(lambda x: (-x @ x / 2, -x), Normal(np.full(50, 2.0), np.ones(50)), 1)
    rng = np.random.default_rng(0)
    assert sampler.move(sampler.first_state(rng), rng)[1] == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 2, 4])
def test_draws_follow_the_judge_and_not_the_guide(steps):
    mean, sd = special.digamma(SHAPES), special.polygamma(1, SHAPES) ** 0.5
    normal = Normal(mean + 0.3 * sd, 1.3 * sd)

    def guide(x):
        z = (x - normal.mean) / normal.sd
        return -z @ z / 2, -z / normal.sd

    sampler = SplitHMC(guide, normal, steps, judge=lambda x: log_gammas(x)[0])
    rng, draws = np.random.default_rng(0), []
    state = sampler.first_state(rng)
    for _ in range(20_000):
        state, _ = sampler.move(state, rng)
        draws.append(state.point)
    np.testing.assert_allclose((np.mean(draws, axis=0) - mean) / sd, 0, atol=0.05)
    np.testing.assert_allclose(np.std(draws, axis=0) / sd, 1, atol=0.05)


def test_calibration_takes_more_steps_for_a_worse_normal():
    rng, density, mode = np.random.default_rng(0), lambda x: (-x @ x / 2, -x), np.zeros(20)
    samplers = (SplitHMC(density, Normal(mode, np.full(20, sd))) for sd in (1, 3, 100))
    good, bad, hopeless = (calibrate(sampler, mode, rng, 32) for sampler in samplers)
    assert (good[0].steps, good[1], bad[1], hopeless[1]) == (0, True, True, False)
    assert bad[0].steps >= 4


@pytest.mark.parametrize("others", [0, 40])
def test_a_calibrated_chain_does_not_rest_in_a_long_tail(others):
    """Nor does it where one skewed parameter hides among many that are all but normal."""
    shapes, rng = np.r_[SHAPES, np.full(others, 1e4)], np.random.default_rng(0)

    def density(x):
        return shapes @ x - np.exp(x).sum(), shapes - np.exp(x)

    peak = Normal(np.log(shapes), shapes**-0.5)
    sampler, _ = calibrate(SplitHMC(density, fit_to_bulk(density, peak, rng)), peak.mean, rng, 32)
    far = peak.at(-4.0 * np.eye(len(shapes))[0])
    tail = sampler.state_at((far - sampler.normal.mean) / sampler.normal.sd)
    assert np.mean([sampler.move(tail, rng)[0] is not tail for _ in range(200)]) > 0.5


def test_fitting_to_the_bulk_mends_a_normals_place_size_and_correlations():
    rng = np.random.default_rng(0)
    root = np.eye(30) + 0.05 * rng.normal(size=(30, 30))
    precision = root.T @ root

    def density(x):
        return -x @ precision @ x / 2, -precision @ x

    normal = fit_to_bulk(density, Normal(np.ones(30), 0.5 * np.eye(30)), rng)
    np.testing.assert_allclose(normal.mean, 0, atol=1e-9)
    np.testing.assert_allclose(normal.factor @ normal.factor.T @ precision, np.eye(30), atol=1e-9)


@pytest.mark.parametrize("unit", [1e-40, 1e-6, 1e40])
def test_single_precision_keeps_points_far_from_zero_and_in_any_unit(unit):
    rng = np.random.default_rng(0)
    normal = Normal(np.full(400, 1e6 * unit), unit * rng.normal(size=(400, 400)) / 20)
    z = rng.normal(size=400)
    assert np.abs(SinglePrecisionNormal.of(normal).at(z) - normal.at(z)).max() < 1e-5 * unit


def judged_chain(judge, estimate, moves=1000):
    normal, rng = Normal(np.log(SHAPES), 1.2 * SHAPES**-0.5), np.random.default_rng(0)
    sampler = SplitHMC(log_gammas, normal, 0, judge, estimate)
    states = [sampler.first_state(rng)]
    for _ in range(moves):
        states.append(sampler.move(states[-1], rng)[0])
    return np.array([state.point for state in states])


def exact(x):
    return log_gammas(x)[0]


def estimate_with(error):
    points = np.log(SHAPES) + 0.05 * np.random.default_rng(1).normal(size=(8, 2))
    return Estimate(lambda x: exact(x) + error(x), points, np.array([exact(x) for x in points]))


@pytest.mark.parametrize(
    "error",
    [
        lambda x: 7 + 0.02 * np.sin(40 * x[0]),
        lambda x: 0.02 * np.sin(40 * x[0]) if x[0] > 0.2 else np.nan,
        lambda x: 0.02 * np.sin(40 * x[0]) if x[0] > 0.2 else -np.inf,
    ],
    ids=["far off but steady", "undefined in a tail", "impossible in a tail"],
)
def test_an_estimate_changes_no_verdict_and_spares_the_judge(error):
    heard = []
    estimated = judged_chain(lambda x: heard.append(x) or exact(x), estimate_with(error))
    assert 0 < len(heard) < 400
    assert estimated[:, 0].min() < 0.2
    np.testing.assert_array_equal(estimated, judged_chain(exact, None))


def test_the_cases_that_the_judge_hears_raise_too_small_a_doubt():
    estimate = estimate_with(lambda x: 0.03 * (x[0] - np.log(SHAPES[0])))
    first, draws = estimate.doubt, judged_chain(exact, estimate, 3000)
    typical_error = 0.03 * draws[:, 0].std()
    assert first < typical_error < estimate.doubt / 3


def test_a_chain_leaves_a_point_that_only_the_estimate_found_possible():
    def judge(x):
        return exact(x) if x[0] > 0 else -np.inf

    normal = Normal(np.log(SHAPES), SHAPES**-0.5)
    estimate, rng = estimate_with(lambda x: 0.0), np.random.default_rng(0)
    estimate.allow_for(np.inf)
    sampler = SplitHMC(log_gammas, normal, 0, judge, estimate)
    state = sampler.state_at(np.array([-3.0, 0.0]))
    assert np.isfinite(state.value)
    for _ in range(10):
        state, _ = sampler.move(state, rng)
    assert state.point[0] > 0
