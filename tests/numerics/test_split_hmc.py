import numpy as np
import pytest
from scipy import special

from bayesdrop._numerics.normal import Normal
from bayesdrop._numerics.split_hmc import SplitHMC, calibrate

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
        draws.append(sampler.normal.at(state.z))
    np.testing.assert_allclose((np.mean(draws, axis=0) - mean) / sd, 0, atol=0.05)
    np.testing.assert_allclose(np.std(draws, axis=0) / sd, 1, atol=0.05)


def test_one_step_is_exact_for_a_normal_that_is_only_off_centre():
    sampler = SplitHMC(lambda x: (-x @ x / 2, -x), Normal(np.full(50, 2.0), np.ones(50)))
    rng = np.random.default_rng(0)
    assert sampler.move(sampler.first_state(rng), rng)[1] == pytest.approx(0, abs=1e-9)


def test_calibration_takes_more_steps_for_a_worse_normal():
    rng, density = np.random.default_rng(0), lambda x: (-x @ x / 2, -x)
    good, bad = (calibrate(density, Normal(np.zeros(20), np.full(20, s)), rng, 32) for s in (1, 3))
    assert (good[0].steps, good[1]) == (1, pytest.approx(1))
    assert bad[0].steps >= 4
    assert bad[1] >= 0.93


def test_a_calibrated_chain_does_not_rest_in_a_long_tail():
    rng, mode = np.random.default_rng(0), Normal(np.log(SHAPES), SHAPES**-0.5)
    sampler, _ = calibrate(log_gammas, mode, rng, 32)
    tail = sampler.state_at(np.array([-4.0, 0.0]))
    assert np.mean([sampler.move(tail, rng)[0] is not tail for _ in range(200)]) > 0.5
