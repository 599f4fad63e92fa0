"""The step method that samples a generative model's dropout posterior."""

import os
from typing import Any, ClassVar

import numpy as np
import pymc as pm

from bayesdrop._compat.pymc import Step
from bayesdrop._graph.averaged_model import Point
from bayesdrop._graph.evaluation import current_value
from bayesdrop._graph.mark import digest
from bayesdrop._graph.model_graph import resolve_model
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.chain import NUTS_STATS, Chain, Settings
from bayesdrop._inference.flat import FlatDensity, plan_fit
from bayesdrop._inference.options import check_expectation, check_options, warn_of_unused_masks
from bayesdrop._inference.surrogate import Surrogate, surrogate_density
from bayesdrop.exceptions import ConvergenceWarning, _warn

_USUAL_GRADIENTS = 30_000  # of the surrogate, in a run of the default length


class DropoutStep(Step):
    """A PyMC step method whose draws follow the dropout posterior.

    The step updates every variable of the model. Each iteration proposes a move by NUTS on a cheap
    surrogate of the log density, and then corrects for the surrogate's error with a Metropolis
    test. The test uses the exact expectation where there is one. Otherwise it uses fresh masks,
    and the penalty method allows for their noise.

    The masks in the trace are fresh draws from their own law, and the Deterministics in the trace
    are computed under those masks. `bd.sample(method="step")` returns the test stage instead, in
    which every mask takes its mean.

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

    Raises
    ------
    bayesdrop.exceptions.UnsupportedModelError
        If the model has a discrete free variable or minibatches, or if `expectation` does not
        apply to a term.

    See Also
    --------
    sample : Runs this step with ``method="step"``.

    Notes
    -----
    ``sample_stats`` describes the Metropolis test. ``accepted`` is its verdict, ``acceptance_rate``
    its probability and ``correction`` its log ratio. With fresh masks, ``n_masks`` counts them and
    ``correction_variance`` is the variance that they cause. A chain whose correction is too noisy
    to trust ends with a `ConvergenceWarning`.

    References
    ----------
    Ceperley and Dewing, "The penalty method for random walks with uncertain energies", 1999.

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
    shown: ClassVar[dict[str, tuple[str, str]]] = {
        "divergences": ("Divergences", ""),
        "step_size": ("Step size", ".3f"),
        "tree_size": ("Grad evals", ""),
        "acceptance_rate": ("Acceptance", ".2f"),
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
        check_expectation(expectation, "step")
        model, given = resolve_model(model), Settings(target_accept, max_treedepth, n_masks)
        settings = Settings(**check_options("step", given._asdict(), model))
        plan = plan_fit(model, expectation)
        self._prepare(plan, settings)
        warn_of_unused_masks(n_masks, plan)
        self.vars = model.value_vars
        self._masks = list(plan.density.affine.masks.values())
        data = (*model.data_vars, *model.dim_lengths.values())
        self._data = {var: digest(current_value(var)) for var in data}

    @classmethod
    def _at_test_stage(cls, plan: Plan, settings: Settings) -> tuple["DropoutStep", pm.Model]:
        """The step for a model with neither masks nor thinned variables, and that model."""
        step = pm.step_methods.BlockedStep.__new__(cls, model=plan.density.model)
        step._prepare(plan, settings)
        step.vars, step._masks, step._data = step._target.model.value_vars, [], {}
        return step, step._target.model

    def _prepare(self, plan: Plan, settings: Settings) -> None:
        self._target = FlatDensity(plan, is_pooled=True)
        self._base = surrogate_density(self._target)
        self._target.compile(estimates=True)
        self._base.compile(calls=_USUAL_GRADIENTS)
        self._settings, self._process = settings, os.getpid()
        self._chain: Chain | None = None

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        """Begin a chain. PyMC calls this; nothing is kept from an earlier chain."""
        if any(digest(current_value(var)) != value for var, value in self._data.items()):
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
        point = point | self._target.unravel(vector)
        for mask in self._masks:
            drawn = mask.law.quantile(np.asarray(self.rng.random(mask.rates.shape)), mask.rates)
            point[mask.name] = np.asarray(drawn, point[mask.name].dtype)
        self._left -= 1
        stats["warning"] = None
        if self._left == 0 and (complaint := self._chain.complaint()):
            if os.getpid() == self._process:
                _warn(complaint, ConvergenceWarning)
            else:
                stats["warning"] = _WarnsOnArrival(complaint)
        return point, [stats]


class _WarnsOnArrival:
    """Carries a worker's warning, with its statistics, to where the user's filters apply."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _warn, (self.message, ConvergenceWarning)
