"""One chain of the step: NUTS on the surrogate, the correction, and the tuning of both.

With ℓ the log of the dropout posterior and ℓ* its cheap surrogate, NUTS on ℓ* proposes a move from
θ to θ′. It is accepted with probability min(1, exp Δ), where

    Δ = [ℓ(θ′) − ℓ*(θ′)] − [ℓ(θ) − ℓ*(θ)].

So the draws follow ℓ, and ℓ* affects only the speed.

The first quarter of tuning runs uncorrected. The rest adds fresh masks until Δ is precise enough,
and sharpens the surrogate if it fits poorly. Where either would cost too much, it lowers the tree
depth instead.
"""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from numpy.typing import NDArray
from pymc.blocking import RaveledVars
from pymc.exceptions import SamplingError
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiagAdapt

from bayesdrop._compat.pymc import as_logp_dlogp_func
from bayesdrop._inference.flat import FlatDensity
from bayesdrop._inference.surrogate import BATCHES, Surrogate
from bayesdrop._numerics.penalty import Correction

NUTS_STATS = (
    "depth",
    "diverging",
    "divergences",
    "energy",
    "reached_max_treedepth",
    "step_size",
    "tree_size",
)

# Tuning runs in windows. The first few follow the surrogate uncorrected: far from the posterior
# its error is large, and would only hold the chain back.
_WINDOWS, _UNCORRECTED_WINDOWS, _SHORTEST_WINDOW = 20, 5, 10
# Goals for the variance of Δ that comes from fresh masks, and from the surrogate's own error.
_NOISE_GOAL, _MISMATCH_GOAL = 0.4, 0.7
# Beyond these the penalty method's error shows in the draws, or the chain hardly moves.
_NOISE_LIMIT, _ACCEPTANCE_LIMIT = 2.0, 0.2
# Array elements that tuning may spend on ℓ at one point.
_CORRECTION_BUDGET = 2**23
# Beyond this many, an enumerated ℓ is its own best surrogate.
_MOST_FIXED_MASKS = 256


class Settings(NamedTuple):
    target_accept: float = 0.8
    max_treedepth: int = 10
    n_masks: int | None = None


class _Record(NamedTuple):
    point: NDArray
    correction: Correction
    depth: int


class Chain:
    """The state of one chain. Every move is NUTS on `surrogate`, accepted by its correction."""

    def __init__(
        self, surrogate: Surrogate, settings: Settings, rng: np.random.Generator, tune: int
    ) -> None:
        self.surrogate, self._settings, self._rng, self._tune = surrogate, settings, rng, tune
        self._target: FlatDensity = surrogate.target
        self._count = (settings.n_masks or 4 * BATCHES) // BATCHES
        self._window = max(_SHORTEST_WINDOW, tune // _WINDOWS)
        self._iteration = 0
        self._recent: list[_Record] = []
        self._kept: list[Correction] = []
        self._nuts: Any = None

    def advance(self, point: NDArray) -> tuple[NDArray, dict[str, Any]]:
        if self._nuts is None:
            self._nuts = self._make_nuts(point)
        tuning = self._nuts.tune = self._iteration < self._tune
        proposal, [stats] = self._nuts.astep(RaveledVars(point, ()))
        if tuning and self._iteration < _UNCORRECTED_WINDOWS * self._window:
            correction = Correction(0.0)
        else:
            correction = self.surrogate.correction(point, proposal.data, self._count)
        accepted = self._rng.random() < correction.acceptance
        point = proposal.data if accepted else point
        report = {name: stats[name] for name in NUTS_STATS} | {
            "accepted": accepted,
            "acceptance_rate": correction.acceptance,
            "surrogate_acceptance_rate": stats["mean_tree_accept"],
            "correction": correction.delta,
            "correction_variance": correction.variance,
            "n_masks": BATCHES * self._count if self._target.sampled else 0,
        }
        self._iteration += 1
        if tuning:
            self._recent.append(_Record(point, correction, stats["depth"]))
            if self._iteration % self._window == 0:
                self._review(self._iteration // self._window)
        else:
            self._kept.append(correction)
        return point, report

    def complaint(self) -> str | None:
        """What is wrong with the draws kept so far, if anything."""
        noise = np.mean([correction.variance for correction in self._kept])
        acceptance = np.mean([correction.acceptance for correction in self._kept])
        if noise > _NOISE_LIMIT:
            return (
                f"The step's correction is too noisy to trust: its variance averages {noise:.2g}, "
                f"and above {_NOISE_LIMIT:g} the draws may be biased. Give it more tuning, or an "
                f"`n_masks` above {BATCHES * self._count}."
            )
        if acceptance < _ACCEPTANCE_LIMIT:
            return (
                f"The step accepted {acceptance:.0%} of its moves, so it explores slowly. Give it "
                "more tuning, or a lower `max_treedepth`."
            )
        return None

    def _make_nuts(self, point: NDArray) -> Any:
        value, gradient = self.surrogate(point)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            raise SamplingError(
                "The log density, averaged over masks, is not finite at the starting point. Give "
                "other `initvals`, and check that no mask takes a parameter out of its range."
            )
        size, depth = len(point), self._settings.max_treedepth
        nuts = pm.NUTS(
            model=self._target.model,
            logp_dlogp_func=as_logp_dlogp_func(self.surrogate),
            initial_point=self._target.template,
            potential=QuadPotentialDiagAdapt(size, point, np.ones(size), 10, dtype="float64"),
            target_accept=self._settings.target_accept,
            max_treedepth=depth,
            early_max_treedepth=min(8, depth),
        )
        nuts.setup_chain(np.random.default_rng(self._rng.integers(2**63)), self._tune, 0)
        return nuts

    def _review(self, window: int) -> None:
        recent, self._recent = self._recent, []
        replaced = window > _UNCORRECTED_WINDOWS and self._adjust(recent)
        # Each tilt moves the chain to where the next can be fitted better, so at first fit often.
        if replaced or window % 2 == 0 or 1 < window <= _UNCORRECTED_WINDOWS:
            self.surrogate.fit_tilt([record.point for record in recent], self._count)

    def _adjust(self, recent: list[_Record]) -> bool:
        """Spend more where Δ varies too much, else shorten the moves. True if ℓ* was replaced."""
        noise = float(np.mean([record.correction.variance for record in recent]))
        # Clipped, so that one wild move does not decide.
        square = np.mean(np.clip([record.correction.delta for record in recent], -4, 4) ** 2)
        depth = float(np.mean([record.depth for record in recent]))
        is_tuned = self._settings.n_masks is None
        if is_tuned and self._recount(noise):
            return False
        if is_tuned and noise > _NOISE_LIMIT / 2:
            self._limit_depth(round(depth) - 1)
        elif square - 1.5 * noise > _MISMATCH_GOAL:
            if self._sharpen(depth):
                return True
            self._limit_depth(round(depth) - 1)
        elif square < _MISMATCH_GOAL / 3:
            self._limit_depth(self._nuts.max_treedepth + 1)
        return False

    def _recount(self, noise: float) -> bool:
        """Move the number of fresh masks towards the goal for their noise. True if it rose."""
        most = max(4, self._target.affordable(_CORRECTION_BUDGET // BATCHES, most=256))
        if noise > _NOISE_GOAL and self._count < most:
            # Evenly spread masks can cut the variance as fast as the square of their number.
            doublings = int(np.ceil(np.log2(noise / _NOISE_GOAL) / 2))
            self._count = min(most, self._count << doublings)
            return True
        if noise < _NOISE_GOAL / 4:
            self._count = max(1, self._count // 2)
        return False

    def _sharpen(self, depth: float) -> bool:
        """Move to more fixed masks while they cost little beside the correction, or to ℓ itself."""
        surrogate, target = self.surrogate, self._target
        count = 4 * surrogate.count if surrogate.base.sampled else surrogate.count
        if not target.sampled:
            has_room = surrogate.base.sampled and count <= _MOST_FIXED_MASKS
            surrogate.use(surrogate.base if has_room else target, count)
            return True
        if count * 2**depth > max(4 * BATCHES * self._count, target.affordable(2**21, most=2**13)):
            return False
        surrogate.use(target, count)
        return True

    def _limit_depth(self, depth: int) -> None:
        depth = int(np.clip(depth, 1, self._settings.max_treedepth))
        self._nuts.max_treedepth, self._nuts.early_max_treedepth = depth, min(8, depth)
