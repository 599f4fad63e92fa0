"""The model whose log density is averaged over the masks, and what it can tell of itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from bayesdrop._compat import pymc as compat
from bayesdrop._graph.evaluation import substitute
from bayesdrop._graph.expectations.kernel_op import RowMeans
from bayesdrop._graph.expectations.strategies import monte_carlo_logp, sobol_masks
from bayesdrop._graph.interpreter import AS_WRITTEN
from bayesdrop._graph.plan import Plan
from bayesdrop.exceptions import _warn

type Point = dict[str, np.ndarray]

_SCRAMBLES = 8


class AveragedRV(compat.NamedRV):
    """An observed variable that draws at the test stage, but has the expected log density."""

    label, default_output = "Averaged", 0
    logp: Variable
    stand_ins: list[Variable]  # for the value, then for each parent

    @classmethod
    def wrap(
        cls, rv: Variable, logp: Variable, value: Variable, parents: Mapping[Variable, Variable]
    ) -> Variable:
        used = [var for var in ancestors([logp]) if var in parents and var is not value]
        inputs = [rv, *(parents[var] for var in used)]
        inner = [var.type() for var in inputs]
        op = cls(inputs=inner, outputs=[inner[0].copy()], ndim_supp=value.ndim - logp.ndim)
        op.logp, op.stand_ins = logp, [value, *used]
        return op(*inputs)

    # Two of these differ by their densities, which the inner graph does not show.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, AveragedRV) and self.logp is other.logp

    def __hash__(self) -> int:
        return hash(type(self))


@compat.register_logp(AveragedRV)
def _expected_logp(op: AveragedRV, values: Any, rv: Variable, *parents: Any, **kwargs: Any) -> Any:
    if compat.is_computing_log_likelihood():
        _warn(
            "This log-likelihood is averaged over the dropout masks, so `az.loo` and `az.compare` "
            "would not score the model that predicts. Use `bd.compute_log_likelihood`."
        )
    bound = zip(op.stand_ins, (*values, *parents), strict=True)
    return substitute(op.logp, {own: given.astype(own.dtype) for own, given in bound})


@compat.register_support_point(AveragedRV)
def _test_stage_point(op: AveragedRV, out: Variable, rv: Variable, *parents: Any) -> Variable:
    return support_point(rv)


class AveragedModel(pm.Model):
    """A `pm.Model` whose posterior is the dropout posterior. Made by `average_masks`."""

    _plan: Plan
    _logps: dict[str, Variable]
    _n_masks: int

    @property
    def expectations(self) -> dict[str, str]:
        """For each density term downstream of a mask, the expectation that it uses."""
        return dict(self._plan.expectations)

    def expectation_error(self, point: Point) -> float:
        """The Monte Carlo standard error of the log density at `point`; 0 without Monte Carlo.

        Parameters
        ----------
        point : dict
            A value for each value variable, as for ``compile_logp()``.

        Returns
        -------
        float
            The log density's standard deviation over independent scrambles of the Sobol masks.
        """
        return float(self._replicates([point]).std(ddof=1))

    def set_data(self, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, because the averaged density was built from the data as they were."""
        raise TypeError(
            f"Cannot set {name!r}: an averaged model holds a frozen copy of the data. Set it on "
            "the generative model and call `bd.average_masks` again, or use `bd.predict(data=...)`."
        )

    def _replicates(self, points: Sequence[Point]) -> np.ndarray:
        """The Monte Carlo terms' sum, (scramble, point), on masks that the model does not use."""
        found = np.zeros((_SCRAMBLES, len(points)))
        for term in self._plan.sampled:
            rngs = np.random.default_rng(1).spawn(_SCRAMBLES)
            first = sobol_masks(term, self._n_masks, np.random.default_rng(1))
            inputs = {v: pt.tensor(dtype=m.dtype, shape=m.shape) for v, m in first.items()}
            evaluate = self._compile(monte_carlo_logp(term, inputs).sum(), list(inputs.values()))
            for row, rng in zip(found, rngs, strict=True):
                masks = sobol_masks(term, self._n_masks, rng).values()
                row += [evaluate(*masks, *self._values(point)) for point in points]
        return found

    def _reaches_cap(self, points: Sequence[Point], kernel: type[RowMeans]) -> dict[str, int]:
        """For each term that calls this kind of kernel, at how many points a row is not exact."""
        counts = {
            name: pt.add(0, *(node.outputs[-1] for node in nodes))
            for name, logp in self._logps.items()
            if (nodes := kernel.calls_in([logp]))
        }
        if not counts:
            return {}
        count = self._compile(pt.stack(list(counts.values())), [])
        found = np.sum([count(*self._values(point)) > 0 for point in points], axis=0)
        return {name: int(n) for name, n in zip(counts, found, strict=True) if n}

    def _compile(self, graph: Variable, inputs: list[Variable]) -> Any:
        # Run a few times only, so NumPy beats waiting for numba.
        [graph] = self._plan.density.on_values([graph], self)
        return pm.compile(
            inputs + self.value_vars, graph, mode=AS_WRITTEN, on_unused_input="ignore"
        )

    def _values(self, point: Point) -> list[np.ndarray]:
        return [np.asarray(point[var.name], dtype=var.dtype) for var in self.value_vars]
