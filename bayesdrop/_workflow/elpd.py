"""Leave-one-out scores from pointwise log-likelihoods, as ArviZ's ``ELPDData``.

Row i enters the dropout posterior as the factor exp E[log q(yᵢ | θ̃)], with E over the masks. So
draws θₛ from the whole posterior stand for the posterior without that row once they are weighted:

    wₛᵢ ∝ exp(−E[log q(yᵢ | θ̃ₛ)]),      Σₛ wₛᵢ = 1.

The row is then predicted by the test-stage model, in which every mask takes its mean:

    elpdᵢ = log Σₛ wₛᵢ q(yᵢ | θₛ).

Its probability integral transform (PIT) takes the same weights, and a prediction ỹₛᵢ by each draw:

    PITᵢ = Σₛ wₛᵢ [ỹₛᵢ < yᵢ] + uᵢ Σₛ wₛᵢ [ỹₛᵢ = yᵢ],      uᵢ uniform on (0, 1).

A row with the frequency weight k stands for k rows. One of them is left out, or the whole row if
k < 1, and its score counts k times.

The largest weights are smoothed by fitting a Pareto tail to them (Vehtari, Gelman and Gabry 2017).
"""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from bayesdrop.exceptions import ApproximationWarning, _warn

_SAMPLE_DIMS = ("chain", "draw")
_FEWEST_DRAWS = 25  # Pareto smoothing fits the top fifth, and needs five values.
_MOST_COPIES = 1_000_000


def leave_one_out(expected: xr.DataArray, test_stage: xr.DataArray, weights: Any = None) -> Any:
    """Score each row with the test-stage model, under the posterior that lacks that row.

    Removing a row from the dropout posterior divides by exp(`expected`), its log-likelihood
    averaged over the masks, but what is scored is its `test_stage` log-likelihood. Both arrays
    have the dims chain and draw, then the observations' own, and neither includes the `weights`.
    """
    import arviz_stats as azs

    expected, test_stage = (a.transpose(*_SAMPLE_DIMS, ...) for a in (expected, test_stage))
    log_weights, pareto_k, relative_ess = _smoothed_weights(expected, weights)
    name = str(test_stage.name or "y")
    tree = xr.DataTree.from_dict({"log_likelihood": test_stage.to_dataset(name=name)})
    result = azs.loo(
        tree,
        pointwise=True,
        var_name=name,
        reff=relative_ess,
        log_weights=log_weights.rename(name),
        pareto_k=pareto_k,
    )
    if weights is None:
        return result
    scores, draws = result.elpd_i.to_numpy(), np.concatenate(test_stage.to_numpy())
    fitted = special.logsumexp(draws, axis=0) - np.log(len(draws))
    # As ArviZ has it for repeated rows, with Bessel's correction.
    count = max(weights.sum(), len(weights), 2)
    squares = weights @ (scores - np.average(scores, weights=weights)) ** 2
    return replace(
        result,
        elpd=float(weights @ scores),
        se=float(np.sqrt(squares * count / (count - 1))),
        p=float(weights @ (fitted - scores)),
        elpd_i=result.elpd_i * weights,
    )


def leave_one_out_pit(
    expected: xr.DataArray,
    predicted: xr.DataArray,
    observed: Any,
    rng: np.random.Generator,
    weights: Any = None,
) -> xr.DataTree:
    """Where each `observed` value falls among the `predicted` ones, when its row is left out.

    `expected` is as in `leave_one_out`, and `predicted` has its shape and the variable's name.
    """
    expected = expected.transpose(*_SAMPLE_DIMS, ...)
    name = str(predicted.name or "y")
    predicted = expected.copy(data=predicted.transpose(*_SAMPLE_DIMS, ...).to_numpy())
    log_weights, pareto_k, _ = _smoothed_weights(expected, weights)
    # Smoothing the tails keeps a PIT off 0 and 1, which ArviZ's test of uniformity needs. It would
    # also replace the uniform draw that breaks a tie, so it is for continuous responses only.
    is_continuous = bool((predicted % 1 != 0).any())
    with np.errstate(all="ignore"):
        pit, _ = predicted.azstats.loo_pit(
            y_obs=pareto_k.copy(data=np.reshape(observed, pareto_k.shape)),
            log_weights=log_weights,
            pareto_k=pareto_k,
            sample_dims=list(_SAMPLE_DIMS),
            random_state=rng,
            pareto_pit=is_continuous,
        )
    if weights is not None:  # Only with every copy of each row are the PITs uniform.
        rows = _copies(weights, rng)
        pit, pareto_k = pit[rows], pareto_k[rows]
        if not is_continuous:
            chances = np.exp(log_weights)
            below, tied = (
                (chances * side).sum(_SAMPLE_DIMS).to_numpy()[rows]
                for side in (predicted < observed, predicted == observed)
            )
            pit = pit.copy(data=below + rng.random(len(rows)) * tied)
    draws = expected.sizes["chain"] * expected.sizes["draw"]
    if not is_continuous:
        pit = pit.clip(0.5 / draws, 1 - 0.5 / draws)
    if unreliable := int((pareto_k > min(1 - 1 / np.log10(draws), 0.7)).sum()):
        _warn(
            f"{unreliable} of {pit.size} rows have too high a Pareto k for their PIT to be "
            "trusted. The result's `pareto_k` group says which.",
            ApproximationWarning,
        )
    values = pit.to_dataset(name=name).assign_attrs(sample_dims=list(pit.dims))
    return xr.DataTree.from_dict({"loo_pit": values, "pareto_k": pareto_k.to_dataset(name=name)})


def _copies(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row as often as its weight says, in proportion if the total is tiny or huge."""
    total = weights.sum()
    ends = np.cumsum(weights) * (max(min(total, _MOST_COPIES), len(weights)) / total)
    counts = np.diff(np.floor(ends + rng.random()), prepend=0).astype(int)
    return np.repeat(np.arange(len(weights)), counts)


def _smoothed_weights(expected: xr.DataArray, weights: Any) -> tuple[Any, Any, float]:
    """The log weights, each row's Pareto k, and the relative ESS of the draws."""
    import arviz_stats  # noqa: F401  (it adds `.azstats` to arrays)

    draws = expected.sizes["chain"] * expected.sizes["draw"]
    if draws < _FEWEST_DRAWS:
        raise ValueError(f"Leave-one-out needs at least {_FEWEST_DRAWS} draws; idata has {draws}.")
    counts = 1.0 if weights is None else weights
    total = (expected * counts).sum([dim for dim in expected.dims if dim not in _SAMPLE_DIMS])
    ess = float(total.azstats.ess(method="mean", relative=True))
    # Below the floor, ArviZ's tail would take in most of the draws.
    ess = float(np.clip(np.nan_to_num(ess, nan=1.0), 0.05, 1.0))
    # ArviZ refuses a tail of equal values, as for a row that no parameter affects. A ramp far
    # below Monte Carlo error breaks the ties, and has the bounded tail that such a row deserves.
    ramp = xr.DataArray(np.linspace(0, 1e-9, draws).reshape(expected.shape[:2]), dims=_SAMPLE_DIMS)
    removed = expected * np.minimum(counts, 1.0) + ramp
    log_weights, pareto_k = removed.azstats.psislw(r_eff=ess, dim=list(_SAMPLE_DIMS))
    return log_weights, pareto_k, ess
