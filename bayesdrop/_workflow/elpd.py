"""Leave-one-out scores from pointwise log-likelihoods, as ArviZ's ``ELPDData``.

Row i enters the dropout posterior as the factor exp E[log q(yᵢ | θ̃)], with E over the masks. So
draws θₛ from the whole posterior stand for the posterior without that row once they are weighted:

    wₛᵢ ∝ exp(−E[log q(yᵢ | θ̃ₛ)]),      Σₛ wₛᵢ = 1.

The row is then predicted by the test-stage model, in which every mask takes its mean:

    elpdᵢ = log Σₛ wₛᵢ q(yᵢ | θₛ).

The largest weights are smoothed by fitting a Pareto tail to them (Vehtari, Gelman and Gabry 2017).
"""

from typing import Any

import numpy as np
import xarray as xr

_SAMPLE_DIMS = ("chain", "draw")
_FEWEST_DRAWS = 25  # Pareto smoothing fits the top fifth, and needs five values.


def leave_one_out(expected: xr.DataArray, test_stage: xr.DataArray) -> Any:
    """Score each row with the test-stage model, under the posterior that lacks that row.

    Removing a row from the dropout posterior divides by exp(`expected`), its log-likelihood
    averaged over the masks, but what is scored is its `test_stage` log-likelihood. Both arrays
    have the dims chain and draw, then the observations' own.
    """
    import arviz_stats as azs

    draws = expected.sizes["chain"] * expected.sizes["draw"]
    if draws < _FEWEST_DRAWS:
        raise ValueError(f"Leave-one-out needs at least {_FEWEST_DRAWS} draws; idata has {draws}.")
    expected, test_stage = (a.transpose(*_SAMPLE_DIMS, ...) for a in (expected, test_stage))
    relative_ess = _relative_ess(expected)
    log_weights, pareto_k = _smoothed_weights(expected, relative_ess)
    name = str(test_stage.name or "y")
    tree = xr.DataTree.from_dict({"log_likelihood": test_stage.to_dataset(name=name)})
    return azs.loo(
        tree,
        pointwise=True,
        var_name=name,
        reff=relative_ess,
        log_weights=log_weights.rename(name),
        pareto_k=pareto_k,
    )


def _relative_ess(expected: xr.DataArray) -> float:
    total = expected.sum([dim for dim in expected.dims if dim not in _SAMPLE_DIMS])
    ess = float(total.azstats.ess(method="mean", relative=True))
    # Below the floor, ArviZ's tail would take in most of the draws.
    return float(np.clip(np.nan_to_num(ess, nan=1.0), 0.05, 1.0))


def _smoothed_weights(expected: xr.DataArray, relative_ess: float) -> tuple[Any, Any]:
    # ArviZ refuses a tail of equal values, as for a row that no parameter affects. A ramp far
    # below Monte Carlo error breaks the ties, and has the bounded tail that such a row deserves.
    ramp = np.linspace(0, 1e-9, expected.sizes["chain"] * expected.sizes["draw"])
    ramp_by_draw = xr.DataArray(ramp.reshape(expected.shape[:2]), dims=_SAMPLE_DIMS)
    return (expected + ramp_by_draw).azstats.psislw(r_eff=relative_ess, dim=list(_SAMPLE_DIMS))
