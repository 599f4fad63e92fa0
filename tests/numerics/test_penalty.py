import numpy as np
import pytest

from bayesdrop._numerics.penalty import Correction


@pytest.mark.parametrize("variance", [0.4, 2.0])
def test_average_acceptance_obeys_detailed_balance(variance):
    noise = np.sqrt(16 * variance) * np.random.default_rng(0).standard_normal((10_000, 16))

    def acceptance(delta):
        return np.mean([Correction.from_estimates(delta + row).acceptance for row in noise])

    # Without the penalty the log ratio would be 0.94 and 0.74.
    assert np.log(acceptance(1.0) / acceptance(-1.0)) == pytest.approx(1, abs=0.03)


def test_a_single_estimate_is_exact():
    assert Correction.from_estimates(np.array([-0.5])) == (-0.5, 0, 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_undefined_estimate_rejects(bad):
    assert Correction.from_estimates(np.array([1.0, bad])).acceptance == 0
