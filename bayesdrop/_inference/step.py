"""The step method that samples a generative model's dropout posterior."""

import hashlib
import os
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep
from rich.progress import TextColumn
from rich.table import Column

from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.evaluation import current_value
from bayesdrop._graph.model_graph import resolve_model
from bayesdrop._inference.chain import NUTS_STATS, Chain, Settings
from bayesdrop._inference.flat import FlatDensity, refuse_minibatches, term_expectations
from bayesdrop._inference.options import check_n_masks, check_target_accept, warn_of_unused_masks
from bayesdrop._inference.results import check_choice, check_count
from bayesdrop._inference.surrogate import BATCHES, Surrogate, surrogate_density
from bayesdrop.exceptions import ConvergenceWarning, _warn

type Point = dict[str, np.ndarray]


class DropoutStep(BlockedStep):
    """A PyMC step method whose draws follow the dropout posterior.

    It owns every variable of the model. Each iteration runs NUTS on a cheap surrogate and
    accepts the move by the exact expectation or, where there is none, by fresh masks and the
    penalty method. The masks in the trace are fresh draws from their law, and the Deterministics
    in it are computed under them; `bd.sample(method="step")` returns the test stage instead.

    Parameters
    ----------
    expectation : {"auto", "exact", "enumerate", "monte_carlo"}
        How the correction is computed. ``"monte_carlo"`` means fresh masks at every iteration.
    target_accept : float
        The acceptance rate to which NUTS tunes its step size on the surrogate.
    max_treedepth : int
        NUTS takes at most 2 to this power steps. Tuning may lower it.
    n_masks : int, optional
        Fresh masks in each correction: a power of two, from 16 up. By default it is tuned.
    model : pm.Model, optional
        The enclosing model by default. Its variables must be continuous.

    Notes
    -----
    ``sample_stats`` gains ``accepted`` and ``acceptance_rate`` for the correction, its log ratio
    ``correction``, ``correction_variance`` and ``n_masks``. A chain whose correction is too noisy
    to trust ends with a `ConvergenceWarning`.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model():
    ...     w_tilde = bd.Dropout("w_tilde", pm.Normal("w"), rate=0.3)
    ...     y = pm.Normal("y", w_tilde, observed=[0.8, 1.3])
    ...     idata = pm.sample(200, step=bd.DropoutStep(), progressbar=False)
    >>> sorted(idata.posterior.data_vars)
    ['w', 'w_tilde', 'w_tilde_mask']
    """

    name = "dropout_step"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        **{name: pm.NUTS.stats_dtypes_shapes[name] for name in (*NUTS_STATS, "warning")},
        "accepted": (bool, []),
        "acceptance_rate": (np.float64, []),
        "surrogate_acceptance_rate": (np.float64, []),
        "correction": (np.float64, []),
        "correction_variance": (np.float64, []),
        "n_masks": (np.int64, []),
    }

    def __init__(
        self,
        *,
        expectation: str = "auto",
        target_accept: float = 0.8,
        max_treedepth: int = 10,
        n_masks: int | None = None,
        model: pm.Model | None = None,
    ) -> None:
        settings = check_step_options(expectation, target_accept, max_treedepth, n_masks)
        model = resolve_model(model)
        density = MaskedDensity(model)
        refuse_minibatches(density)
        self._prepare(density, term_expectations(density, expectation), settings)
        self.vars = model.value_vars
        self._masks = list(density.affine.masks.values())
        data = (*model.data_vars, *model.dim_lengths.values())
        self._data = {var: _snapshot(var) for var in data}

    @classmethod
    def _at_test_stage(
        cls, density: MaskedDensity, expectations: dict[str, str], settings: Settings
    ) -> tuple["DropoutStep", pm.Model]:
        """The step for a model with neither masks nor thinned variables, and that model."""
        step = BlockedStep.__new__(cls, model=density.model)
        step._prepare(density, expectations, settings)
        step.vars, step._masks, step._data = step._target.model.value_vars, [], {}
        return step, step._target.model

    def _prepare(
        self, density: MaskedDensity, expectations: dict[str, str], settings: Settings
    ) -> None:
        self._target = FlatDensity(density, expectations)
        self._base = surrogate_density(density, self._target)
        warn_of_unused_masks(settings.n_masks, expectations)
        self._target.compile(estimates=True)
        self._base.compile()
        self._settings, self._process = settings, os.getpid()
        self._chain: Chain | None = None

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        """Begin a chain. PyMC calls this; nothing is kept from an earlier chain."""
        if any(_snapshot(var) != value for var, value in self._data.items()):
            raise ValueError("The model's data have changed: make a new `bd.DropoutStep()`.")
        super().setup_chain(rng, tune, draws)
        surrogate = Surrogate(self._base, self._target, self.rng)
        self._chain = Chain(surrogate, self._settings, self.rng, tune)
        self._left = tune + draws if draws else -1

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        """Make one move from `point`."""
        if self._chain is None:
            raise RuntimeError("Pass the step to `pm.sample`, or call `setup_chain` first.")
        vector, stats = self._chain.advance(self._target.ravel(point))
        masks = {
            mask.name: mask.law.quantile(np.asarray(self.rng.random(mask.rates.shape)), mask.rates)
            for mask in self._masks
        }
        masks = {name: np.asarray(value, point[name].dtype) for name, value in masks.items()}
        self._left -= 1
        stats["warning"] = None
        if self._left == 0 and (complaint := self._chain.complaint()):
            if os.getpid() == self._process:
                _warn(complaint, ConvergenceWarning)
            else:
                stats["warning"] = _WarnsOnArrival(complaint)
        return point | self._target.unravel(vector) | masks, [stats]

    @staticmethod
    def _progressbar_config(n_chains: int = 1) -> tuple[list[Any], dict[str, Any]]:
        columns, stats = pm.NUTS._progressbar_config(n_chains)
        header = Column("Acceptance", ratio=1)
        accepted = TextColumn("{task.fields[acceptance_rate]:0.2f}", table_column=header)
        return [*columns, accepted], stats | {"acceptance_rate": [0] * n_chains}

    @staticmethod
    def _make_progressbar_update_functions() -> tuple[Any]:
        [of_nuts] = pm.NUTS._make_progressbar_update_functions()
        return (lambda stats: of_nuts(stats) | {"acceptance_rate": stats["acceptance_rate"]},)


class _WarnsOnArrival:
    """Carries a worker's warning, with its statistics, to where the user's filters apply."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _warn, (self.message, ConvergenceWarning)


def check_step_options(
    expectation: str, target_accept: float = 0.8, max_treedepth: int = 10, n_masks: Any = None
) -> Settings:
    if check_choice("expectation", expectation, EXPECTATIONS) == "gaussian":
        raise ValueError(
            "expectation='gaussian' would make the step's correction an approximation. Use "
            "'auto', or `bd.sample(method='nuts', expectation='gaussian')` for equation (10)."
        )
    check_target_accept(target_accept)
    check_n_masks(n_masks, BATCHES)
    return Settings(target_accept, check_count("max_treedepth", max_treedepth), n_masks)


def _snapshot(var: Any) -> tuple[Any, ...]:
    value = np.asarray(current_value(var))
    return value.shape, hashlib.sha256(value.tobytes()).digest()
