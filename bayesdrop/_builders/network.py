"""A small network with unit dropout: its PyMC model, and its forward pass in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdrop._families.family import FAMILIES, Shapes, coords_of

# One draw of every variable.
type Draw = Mapping[str, NDArray]

_BIAS_SD = 1.0
_OUTPUT_GAIN = 2.0


@dataclass(frozen=True)
class Network:
    """Hidden layers of tanh units on scaled inputs; the output is `y_mean` + `y_scale` · (…)."""

    hidden: tuple[int, ...]
    family: str
    rate: float
    prior_scale: float
    y_mean: float
    y_scale: float

    def shapes(self, features: list[Any]) -> Shapes:
        units = [(f"unit_{k}", list(range(width))) for k, width in enumerate(self.hidden, 1)]
        shapes: Shapes = {"w": dict(units[-1:]), "intercept": {}}
        for k, (before, own) in enumerate(pairwise([("feature", features), *units]), 1):
            shapes |= {f"w_{k}": dict([before, own]), f"b_{k}": dict([own])}
        return shapes | ({"sigma": {}} if FAMILIES[self.family].conjugate else {})

    def model(self, inputs: Any, y: NDArray, shapes: Shapes, obs: NDArray) -> Any:
        import pymc as pm

        from bayesdrop._builders.glm_model import design_times
        from bayesdrop._graph.node import Dropout

        dims, width = {name: tuple(own) for name, own in shapes.items()}, inputs.shape[1]
        with pm.Model(coords=coords_of(shapes) | {"obs": obs}) as model:
            units = inputs
            for k, next_width in enumerate(self.hidden, 1):
                w = pm.Normal(f"w_{k}", 0, self.prior_scale / np.sqrt(width), dims=dims[f"w_{k}"])
                bias = pm.Normal(f"b_{k}", 0, _BIAS_SD, dims=dims[f"b_{k}"])
                active = pm.math.tanh(bias + design_times(units, w))
                units = Dropout(f"h_{k}_tilde", active, self.rate, mask_dims=f"unit_{k}")
                width = next_width
            w = pm.Normal("w", 0, _OUTPUT_GAIN * self.prior_scale / np.sqrt(width), dims=dims["w"])
            h = self.y_mean + self.y_scale * (pm.Normal("intercept", 0, 2.5) + units @ w)
            params = {"sigma": pm.HalfNormal("sigma", self.y_scale)} if "sigma" in shapes else {}
            FAMILIES[self.family].observe(pm, h, **params, observed=y, dims="obs")
        return model

    def last_layer(self, inputs: Any, draw: Draw, rng: np.random.Generator | None) -> NDArray:
        """The last units before their own mask. With `rng`, earlier layers are thinned."""
        units = inputs
        for k in range(1, len(self.hidden) + 1):
            thinned = units if k == 1 else self.thinned(units, rng)
            units = np.tanh(draw[f"b_{k}"] + thinned @ draw[f"w_{k}"])
        return units

    def thinned(self, units: NDArray, rng: np.random.Generator | None) -> NDArray:
        if rng is None:
            return units
        return units * ((rng.random(units.shape[1]) >= self.rate) / (1 - self.rate))

    def output(self, units: NDArray, draw: Draw) -> NDArray:
        return self.y_mean + self.y_scale * (draw["intercept"] + units @ draw["w"])

    def predictor(self, inputs: Any, draw: Draw, rng: np.random.Generator | None = None) -> NDArray:
        """At the test stage, or with `rng` under one mask."""
        return self.output(self.thinned(self.last_layer(inputs, draw, rng), rng), draw)
