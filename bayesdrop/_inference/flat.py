"""The dropout posterior as a compiled function of one unconstrained vector."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.data import MinibatchOp
from pymc.initial_point import make_initial_point_fn
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from pytensor.graph import Variable
from xarray import DataTree

from bayesdrop._graph.average import build_average, with_logps
from bayesdrop._graph.density import MaskedDensity
from bayesdrop._graph.evaluation import shape_of, substitute
from bayesdrop._graph.expectations.kernel_op import RowMeans
from bayesdrop._graph.expectations.rowwise.quadrature_op import Quadrature, pooled
from bayesdrop._graph.expectations.rowwise.sketch import sketched
from bayesdrop._graph.expectations.sampled import Masks, SampledTerms
from bayesdrop._graph.interpreter import Function, interpreting, may_interpret
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.results import make_result
from bayesdrop._numerics.laplace import LogDensity
from bayesdrop.exceptions import UnsupportedModelError

# Elements in the largest array of one call, which keeps it in the processor's cache.
_CHUNK_ELEMENTS = 2**17
_ZERO, _ONE = np.array(0.0), np.array(1.0)


def plan_fit(model: pm.Model, expectation: str, *, is_checked: bool = False) -> Plan:
    density = MaskedDensity(model, is_checked=is_checked)
    if any(isinstance(var.owner.op, MinibatchOp) for var in density.parents.values()):
        raise UnsupportedModelError(
            "This method needs all the data at once, and the model draws minibatches. Use "
            "`pm.fit(model=bd.average_masks(model))`, or remove `pm.Minibatch`."
        )
    return Plan(density, expectation)


class FlatDensity:
    """ℓ(θ) = log q(θ) + E log q(y | θ̃), with each term averaged as the `plan` says.

    The "monte_carlo" terms take their masks as an argument, and are held in `sampled`. `model` has
    the variables of the result. If there are sampled terms, its own log density is not ℓ.

    If `is_pooled`, a quadrature's rows share their tolerance. That is quicker, and as exact for
    their sum, but leaves the gradient too rough to difference.
    """

    def __init__(self, plan: Plan, *, is_pooled: bool = False) -> None:
        self.plan, self._is_pooled = plan, is_pooled
        self.model = self._fixed = build_average(plan, n_masks=2, summed=True)
        if discrete := [var.name for var in self.model.discrete_value_vars]:
            raise UnsupportedModelError(
                f"This method needs continuous variables, and {discrete[0]!r} is discrete. Sum it "
                "out, as `pm.Mixture` does, or use `bd.sample(method='nuts')`, which gives "
                "discrete variables to PyMC's own steps."
            )
        self.sampled = SampledTerms(plan.sampled) if plan.sampled else None
        if plan.sampled:
            nothing = {term.name: pt.zeros(shape_of(term.logp)) for term in plan.sampled}
            self._fixed = with_logps(plan.density, self.model._logps | nothing)
        self.is_costly = bool(plan.costly_terms)
        # Sampled masks make large arrays of small data.
        self._is_small = may_interpret(plan.density.model) and not plan.sampled
        self.has_sketch = bool(plan.terms_using(Quadrature))
        self._estimates_apart = bool(self.sampled) or (self.has_sketch and not is_pooled)
        # In the model's order. PyMC's is the graph's, which even a node at rate 0 would change.
        point = self.model.initial_point(0)
        self.template = {var.name: point[var.name] for var in self.model.value_vars}
        self._places, self.size = [], 0
        for name, like in self.template.items():
            place = slice(self.size, self.size + like.size)
            self._places.append((name, place, like.shape, like.dtype.name))
            self.size = place.stop

    def ravel(self, point: Mapping[str, NDArray]) -> NDArray:
        return np.concatenate([np.ravel(point[name]) for name in self.template], dtype=float)

    def unravel(self, vectors: Any) -> dict[str, Any]:
        """The value variables, from one vector, a symbolic one, or an array of many."""
        batch = () if vectors.ndim == 1 else vectors.shape[:-1]
        return {
            name: vectors[..., place].reshape((*batch, *shape)).astype(dtype)
            for name, place, shape, dtype in self._places
        }

    def start(self, initvals: Mapping[str, Any] | None, rng: np.random.Generator) -> NDArray:
        with interpreting():
            make_point = make_initial_point_fn(model=self.model, overrides=initvals)
        return self.ravel(make_point(int(rng.integers(2**30))))

    def draw_masks(self, rng: np.random.Generator, count: int, batches: int = 1) -> Masks:
        return self.sampled.draw(rng, count, batches) if self.sampled else []

    def affordable(self, elements: int, most: int = 1024) -> int:
        """How many draws of the masks, a power of two, fit in so many array elements."""
        work = max(1, self.sampled.work if self.sampled else 1)
        return min(most, 2 ** int(np.log2(max(1, elements // work))))

    def under(self, masks: Masks) -> LogDensity:
        """The value and gradient, averaged over these masks."""
        return partial(self._value_and_gradient, list(self._chunks(masks)))

    def estimates(self, vector: NDArray, masks: Masks) -> NDArray:
        """The value under each draw of the masks."""
        if not self._estimates_apart:
            return np.array([self.value(vector)])
        return np.concatenate([self._estimates(vector, *chunk) for chunk in self._chunks(masks)])

    def value(self, vector: NDArray) -> float:
        """Of a density that samples no masks."""
        if self._is_small:
            return float(self._value(vector))
        # The kernel skips a gradient that is scaled by 0, which saves a second compilation.
        return float(self._gradient(vector, _ZERO)[0])

    def sketch(self, count: int, vector: NDArray) -> float:
        """The value, roughly, with `count` nodes for each predictor of a quadrature."""
        return float(self._sketch(vector, np.array(float(count))))

    def compile(self, *, estimates: bool = False, sketch: bool = False, calls: int = 0) -> None:
        """Get ready now for so many gradients, and not on first use in each process."""
        self._gradient.expect(calls)
        if estimates and self._estimates_apart:
            self._estimates.expect(0)
        if sketch:
            self._sketch.expect(0)
        if self._is_small and self._is_pooled:
            self._value.expect(0)

    def stop_interpreting(self) -> None:
        """The next gradient, if there is one, is compiled."""
        self._gradient.calls_left = min(self._gradient.calls_left, 1)

    @property
    def interpreted_calls(self) -> float:
        """How many more gradients it would find before compiling."""
        return self._gradient.calls_left

    def variables(self, points: NDArray, names: list[str] | None) -> dict[str, NDArray]:
        """The free variables on their own scales, and the Deterministics, at each point."""
        model = self.model
        names = [var.name for var in model.unobserved_RVs] if names is None else names
        graphs = model.replace_rvs_by_values([model[name] for name in names])
        with interpreting():
            evaluate = pm.compile(model.value_vars, graphs, on_unused_input="ignore")
        values = self.unravel(points)
        inputs = zip(*(values[var.name] for var in model.value_vars), strict=True)
        evaluate.trust_input = True
        draws = [evaluate(*map(np.asarray, each)) for each in inputs]
        return dict(zip(names, map(np.stack, zip(*draws, strict=True)), strict=True))

    def result(self, points: NDArray, names: list[str] | None, **how: Any) -> DataTree:
        """From the chains' points, one chain after another. `how` is as in `make_result`."""
        coords, dims = coords_and_dims_for_inferencedata(self.model)
        return make_result(
            self.variables(points, names),
            expectation=self.plan.describe(),
            observed_data=find_observations(self.model),
            constant_data=find_constants(self.model),
            dims=dims,
            coords=coords,
            **how,
        )

    def _chunks(self, masks: Masks) -> Iterator[Masks]:
        size = self.affordable(_CHUNK_ELEMENTS)
        for start in range(0, len(masks[0]) if masks else 1, size):
            yield [mask[start : start + size] for mask in masks]

    def _value_and_gradient(self, chunks: list[Masks], vector: NDArray) -> tuple[float, NDArray]:
        value, gradient = self._gradient(vector, _ONE, *chunks[0])
        for chunk in chunks[1:]:  # Counts are powers of two, so the chunks are equal.
            more = self._gradient(vector, _ONE, *chunk)
            value, gradient = value + more[0], gradient + more[1]
        return float(value) / len(chunks), gradient / len(chunks)

    @cached_property
    def _graph(self) -> tuple[Variable, Variable]:
        logp = self._fixed.logp()
        if self.sampled:
            logp = logp + self.plan.density.on_values([self.sampled.estimates], self._fixed)[0]
        by_name = {var.name: var for var in self._fixed.value_vars}
        inputs = [by_name[name] for name in self.template]
        [logp], joined = join_nonshared_inputs(self.template, [logp], inputs)
        vector = pt.tensor("vector", dtype="float64", shape=(self.size,))
        return vector, substitute(logp, {joined: vector.astype(joined.dtype)})

    @cached_property
    def _gradient(self) -> Any:
        vector, logp = self._graph
        logp = pooled(logp) if self._is_pooled else logp
        mean, scale = rewrite_pregrad(logp.mean()), pt.dscalar("scale")
        scaled = scale * mean if RowMeans.calls_in([mean]) else mean
        gradient = pt.grad(scaled, vector, disconnected_inputs="ignore")
        return self._function([mean, gradient], (scale, _ONE))

    @cached_property
    def _value(self) -> Function:
        logp = self._graph[1]
        return self._function((pooled(logp) if self._is_pooled else logp).mean())

    @cached_property
    def _estimates(self) -> Any:
        return self._function(pt.atleast_1d(pooled(self._graph[1])))

    @cached_property
    def _sketch(self) -> Any:
        count = pt.dscalar("count")
        return self._function(sketched(self._graph[1], count), (count, np.array(8.0)))

    def _function(self, outputs: Any, *settings: tuple[Variable, NDArray]) -> Function:
        """Each of the `settings` is one more input, with a value that it may take."""
        inputs = {self._graph[0]: self.ravel(self.template), **dict(settings)}
        if self.sampled:
            masks = self.draw_masks(np.random.default_rng(0), 1)
            inputs |= zip(self.sampled.inputs, masks, strict=True)
        with self._fixed:
            return Function(inputs, outputs, self._is_small)
