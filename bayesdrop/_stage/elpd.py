"""Leave-one-out scores from pointwise log-likelihoods, as ArviZ's ``ELPDData``.

Row i enters the dropout posterior as the factor exp E[log q(yᵢ | θ̃)], with E over the masks. So
draws θₛ from the whole posterior stand for the posterior without that row once they are weighted:

    wₛᵢ ∝ exp(−E[log q(yᵢ | θ̃ₛ)]),      Σₛ wₛᵢ = 1.

The row is then predicted by the test-stage model, in which every mask takes its mean:

    elpdᵢ = log Σₛ wₛᵢ q(yᵢ | θₛ).

Its probability integral transform (PIT) takes the same weights, and a prediction ỹₛᵢ by each draw:

    PITᵢ = Σₛ wₛᵢ [ỹₛᵢ < yᵢ] + uᵢ Σₛ wₛᵢ [ỹₛᵢ = yᵢ],      uᵢ uniform on (0, 1).

A row with the frequency weight k stands for k rows. One of them is left out, or the whole row if
the weights are not counts, and its score counts k times.

ArviZ uses one array both to remove a row and to score it. But weights ignore a constant in each
row, so E[log q(yᵢ | θ̃ₛ)] + cᵢ gives it these weights and, with the right cᵢ, this score.

The largest weights are smoothed by fitting a Pareto tail to them (Vehtari, Gelman and Gabry 2017).
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from bayesdrop._numerics import pareto
from bayesdrop._numerics.blocks import blocks
from bayesdrop._stage.weights import FEWEST_DRAWS
from bayesdrop.exceptions import ApproximationWarning, _warn

_SAMPLE_DIMS = ("chain", "draw")
_MOST_COPIES = 1_000_000
_BATCHES = 20
FLATTERED = (
    "The sparse prior's scales were fitted to all the rows, including each one that is left out, "
    "so these scores flatter the model. By default the GLM's own methods refit them to folds."
)
_DESCRIPTION = (
    "Each row's log-likelihood averaged over the dropout masks, plus a constant for each row. Its "
    "importance weights are those of the dropout posterior, and its leave-one-out score is that "
    "of the test-stage model. Its values are not log densities."
)


class LeaveOneOut:
    """The weights that remove each row from the dropout posterior, and what they give.

    `expected` is each row's log-likelihood averaged over the masks, without the rows' `weights`.
    It has the variable's name, and the dims chain and draw and then the observations' own.
    So much of each row's weight is `removed`.
    """

    def __init__(
        self, idata: xr.DataTree, expected: xr.DataArray, weights: Any = None, removed: Any = 1.0
    ) -> None:
        import arviz_stats  # noqa: F401  (it adds `.azstats` to arrays)

        self._expected, self._weights = expected.transpose(*_SAMPLE_DIMS, ...), weights
        self._removed = removed
        self._name, self._draws = (
            str(expected.name),
            expected.sizes["chain"] * expected.sizes["draw"],
        )
        if self._draws < FEWEST_DRAWS:  # Pareto smoothing fits the top fifth, and needs five.
            raise ValueError(
                f"Leave-one-out needs at least {FEWEST_DRAWS} draws; idata has {self._draws}."
            )
        self._relative_ess = _relative_ess(idata["posterior"].to_dataset())

    @property
    def log_weights(self) -> np.ndarray:
        """As (draws, rows)."""
        return self._smoothed[0].transpose(*self._expected.dims).to_numpy().reshape(self._draws, -1)

    @property
    def is_unreliable(self) -> np.ndarray:
        """For each row, whether its Pareto k is too high."""
        return (self._smoothed[1] > self._good_k).to_numpy()

    def score(self, test_stage: Any) -> Any:
        """As ``ELPDData``, from each draw's test-stage log density of one copy of each row."""
        import arviz_stats as azs

        (log_weights, pareto_k), weights = self._smoothed, self._weights
        test_stage = self._like_expected(test_stage)
        result = azs.loo(
            xr.DataTree.from_dict({"log_likelihood": test_stage.to_dataset()}),
            pointwise=True,
            reff=self._relative_ess,
            log_weights=log_weights.rename(self._name),
            pareto_k=pareto_k,
        )
        return result if weights is None else self._with_scores(result.elpd_i, test_stage, result)

    def scores(self, test_stage: Any) -> np.ndarray:
        """Those of `score`, for one copy of each row, with no warning of their Pareto k."""
        return _log_sums(self._smoothed[0], self._like_expected(test_stage))

    def monte_carlo_error(self, test_stage: Any) -> float:
        """Of the total of `score`."""
        log_weights = self.log_weights
        terms = log_weights + np.reshape(np.asarray(test_stage), log_weights.shape)
        shares = special.softmax(terms, axis=0) - special.softmax(log_weights, axis=0)
        return monte_carlo_error(
            np.sum(shares * (1 if self._weights is None else self._weights), 1)
        )

    def refitted(self, scores: Any, test_stage: Any) -> Any:
        """As `score`, for rows that have the `scores` of real refits, and so no Pareto k."""
        scores = self._expected.isel(chain=0, draw=0, drop=True).copy(data=scores)
        result = _without_weights(scores, self._draws)
        return self._with_scores(scores, self._like_expected(test_stage), result)

    def for_arviz(self, scores: np.ndarray) -> xr.DataArray:
        """The ``log_likelihood`` from which `az.loo` gives the rows these `scores`."""
        # Whole rows, so that the sum is the fit's likelihood, as power-scaling needs.
        whole = self._untied(counts := 1.0 if self._weights is None else self._weights)
        log_weights, _ = self._smoothed if self._weights is None else self._smooth(whole)
        whole -= _log_sums(log_weights, whole) - counts * scores
        return whole.rename(self._name)

    def pit(self, predicted: Any, observed: Any, rng: np.random.Generator) -> xr.DataTree:
        """Where each `observed` value falls among the `predicted` ones, with its row left out."""
        log_weights, pareto_k = self._smoothed
        if unreliable := int((pareto_k > self._good_k).sum()):
            _warn(
                f"{unreliable} of {pareto_k.size} rows have too high a Pareto k for their PIT to "
                "be trusted. The result's `pareto_k` group says which.",
                ApproximationWarning,
            )
        return self._pit(predicted, observed, rng, log_weights, pareto_k)

    def refitted_pit(self, predicted: Any, observed: Any, rng: np.random.Generator) -> xr.DataTree:
        """As `pit`, for predictions from fits that lacked their rows."""
        equal = self._equal_weights
        return self._pit(
            predicted, observed, rng, equal, 0 * equal.isel(chain=0, draw=0, drop=True)
        )

    def _pit(
        self, predicted: Any, observed: Any, rng: Any, log_weights: Any, pareto_k: Any
    ) -> xr.DataTree:
        predicted = self._like_expected(predicted)
        # Smoothing the tails keeps a PIT off 0 and 1, which ArviZ's test of uniformity needs. It
        # would also replace the uniform draw that breaks a tie, so it is for continuous y only.
        is_continuous = bool((predicted % 1 != 0).any())
        y, parts = pareto_k.copy(data=np.reshape(observed, pareto_k.shape)), []
        for some in _row_blocks(predicted):
            with np.errstate(all="ignore"):
                part, _ = predicted[some].azstats.loo_pit(
                    y_obs=y[some],
                    log_weights=log_weights[some],
                    pareto_k=pareto_k[some],
                    sample_dims=list(_SAMPLE_DIMS),
                    random_state=rng,
                    pareto_pit=is_continuous,
                )
            parts.append(part)
        pit = _joined(parts)
        if self._weights is not None:  # Only with every copy of each row are the PITs uniform.
            rows = _copies(self._weights, rng)
            pit, pareto_k = pit[rows], pareto_k[rows]
            if not is_continuous:
                below, tied = (
                    _weighted_means(log_weights, side)[rows]
                    for side in (predicted < observed, predicted == observed)
                )
                pit = pit.copy(data=below + rng.random(len(rows)) * tied)
        if not is_continuous:
            pit = pit.clip(0.5 / self._draws, 1 - 0.5 / self._draws)
        values = pit.to_dataset(name=self._name).assign_attrs(sample_dims=list(pit.dims))
        groups = {"loo_pit": values, "pareto_k": pareto_k.to_dataset(name=self._name)}
        return xr.DataTree.from_dict(groups)

    @property
    def _equal_weights(self) -> xr.DataArray:
        return self._expected.copy(data=np.broadcast_to(-np.log(self._draws), self._expected.shape))

    @property
    def _good_k(self) -> float:
        return _good_k(self._draws)

    @cached_property
    def _smoothed(self) -> tuple[Any, Any]:
        """The log weights, and each row's Pareto k."""
        return self._smooth(self._untied(self._removed))

    def _smooth(self, removed: xr.DataArray) -> tuple[Any, Any]:
        return removed.azstats.psislw(r_eff=self._relative_ess, dim=list(_SAMPLE_DIMS))

    def _untied(self, counts: Any) -> xr.DataArray:
        # ArviZ refuses a tail of equal values, as for a row that no parameter affects. A ramp far
        # below Monte Carlo error breaks the ties, and has the bounded tail that suits such a row.
        ramp = np.linspace(0, 1e-9, self._draws).reshape(self._expected.shape[:2])
        return self._expected * counts + xr.DataArray(ramp, dims=_SAMPLE_DIMS)

    def _like_expected(self, values: Any) -> xr.DataArray:
        return self._expected.copy(data=np.reshape(np.asarray(values), self._expected.shape))

    def _with_scores(self, scores: xr.DataArray, test_stage: xr.DataArray, result: Any) -> Any:
        weights = np.ones(scores.size) if self._weights is None else self._weights
        own, fitted = scores.to_numpy(), _log_sums(self._equal_weights, test_stage)
        return replace(_totalled(result, scores, weights), p=float(weights @ (fitted - own)))


def fresh_score(log_densities: xr.DataArray, weights: Any = None) -> Any:
    """As ``ELPDData``, from each draw's log density of rows that the fit never saw."""
    draws = log_densities.sizes["chain"] * log_densities.sizes["draw"]
    equal = log_densities.copy(data=np.broadcast_to(-np.log(draws), log_densities.shape))
    scores = log_densities.isel(chain=0, draw=0, drop=True).copy(
        data=_log_sums(equal, log_densities)
    )
    weights = np.ones(scores.shape) if weights is None else weights
    return replace(_totalled(_without_weights(scores, draws), scores, weights), p=0.0)


def is_unreliable(log_densities: np.ndarray) -> np.ndarray:
    """For each row, whether the Pareto k of its (draws, rows) densities is too high for their mean.

    Leave-one-out asks the same of its weights.
    """
    return np.array([pareto.pareto_k(row) for row in log_densities.T]) > _good_k(len(log_densities))


def monte_carlo_error(influence: np.ndarray) -> float:
    """Of a total, from each draw's part in its error, by batches of draws in the chains' order."""
    batches = [part.sum() for part in np.array_split(influence, min(_BATCHES, len(influence)))]
    return float(np.sqrt(len(batches)) * np.std(batches, ddof=1)) if len(batches) > 1 else np.inf


def _totalled(result: Any, scores: xr.DataArray, weights: np.ndarray) -> Any:
    own, counts = scores.to_numpy().ravel(), weights.ravel()
    # As ArviZ has it for repeated rows, with Bessel's correction.
    count = max(counts.sum(), len(counts), 2)
    squares = counts @ (own - np.average(own, weights=counts)) ** 2
    error = float(np.sqrt(squares * count / (count - 1)))
    return replace(result, elpd=float(counts @ own), se=error, elpd_i=scores * weights)


def _without_weights(scores: xr.DataArray, draws: int) -> Any:
    """The frame of a result whose rows needed no importance weights, and so have no Pareto k."""
    from arviz_stats.utils import ELPDDataLOO

    return ELPDDataLOO(
        **dict.fromkeys(["elpd", "se", "p"], np.nan),
        n_samples=draws,
        n_data_points=scores.size,
        scale="log",
        warning=False,
        good_k=_good_k(draws),
        pareto_k=xr.zeros_like(scores),
    )


def _good_k(draws: int) -> float:
    return min(1 - 1 / np.log10(max(draws, FEWEST_DRAWS)), 0.7)


def as_log_likelihood(arrays: list[xr.DataArray], noise: str) -> xr.Dataset:
    attrs = {"description": _DESCRIPTION, "noise": noise, "sample_dims": list(_SAMPLE_DIMS)}
    return xr.Dataset({array.name: array for array in arrays}, attrs=attrs)


def _row_blocks(values: xr.DataArray) -> Iterator[dict[Any, slice]]:
    """Selections along the first dim of the observations, if they have any."""
    if values.ndim == len(_SAMPLE_DIMS):
        return iter([{}])
    dim, length = values.dims[2], values.shape[2]
    return ({dim: rows} for rows in blocks(length, values.size // length))


def _joined(parts: list[xr.DataArray]) -> xr.DataArray:
    return parts[0] if len(parts) == 1 else xr.concat(parts, parts[0].dims[0])


def _log_sums(log_weights: xr.DataArray, values: xr.DataArray) -> np.ndarray:
    """log Σₛ wₛᵢ exp(valuesₛᵢ) for each row."""
    terms = (values[rows] + log_weights[rows] for rows in _row_blocks(values))
    return _joined([each.reduce(special.logsumexp, _SAMPLE_DIMS) for each in terms]).to_numpy()


def _weighted_means(log_weights: xr.DataArray, values: xr.DataArray) -> np.ndarray:
    terms = (values[rows] * np.exp(log_weights[rows]) for rows in _row_blocks(values))
    return _joined([each.sum(_SAMPLE_DIMS) for each in terms]).to_numpy()


def _relative_ess(posterior: xr.Dataset) -> float:
    """As `az.loo` has it, so that both smooth the same tail."""
    if posterior.sizes["chain"] == 1:
        return 1.0
    with np.errstate(all="ignore"):
        sizes = posterior.azstats.ess(method="mean").values()
    draws = posterior.sizes["chain"] * posterior.sizes["draw"]
    return float(np.hstack([each.to_numpy().ravel() for each in sizes]).mean() / draws)


def _copies(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row as often as its weight says, in proportion if the total is tiny or huge."""
    total = weights.sum()
    ends = np.cumsum(weights) * (max(min(total, _MOST_COPIES), len(weights)) / total)
    counts = np.diff(np.floor(ends + rng.random()), prepend=0).astype(int)
    return np.repeat(np.arange(len(weights)), counts)
