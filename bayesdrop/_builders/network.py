"""A small network with unit dropout: its PyMC model, and its forward pass in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pymc as pm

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

    def coords(self, features: list[Any]) -> dict[str, Any]:
        units = {f"unit_{k}": list(range(width)) for k, width in enumerate(self.hidden, 1)}
        return {"feature": features, **units}

    def dims(self) -> dict[str, tuple[str, ...]]:
        layers = list(self.coords([]))
        dims: dict[str, tuple[str, ...]] = {"w": (layers[-1],), "intercept": ()}
        for k, (before, units) in enumerate(pairwise(layers), 1):
            dims |= {f"w_{k}": (before, units), f"b_{k}": (units,)}
        return dims | ({"sigma": ()} if self.family == "normal" else {})

    def model(self, inputs: Any, y: NDArray, features: list[Any]) -> "pm.Model":
        import pymc as pm

        from bayesdrop._builders.glm_model import design_times
        from bayesdrop._graph.node import Dropout

        dims, width = self.dims(), inputs.shape[1]
        with pm.Model(coords=self.coords(features) | {"obs": range(len(y))}) as model:
            units = inputs
            for k, next_width in enumerate(self.hidden, 1):
                w = pm.Normal(f"w_{k}", 0, self.prior_scale / np.sqrt(width), dims=dims[f"w_{k}"])
                bias = pm.Normal(f"b_{k}", 0, _BIAS_SD, dims=dims[f"b_{k}"])
                active = pm.math.tanh(bias + design_times(units, w))
                units = Dropout(f"h_{k}_tilde", active, self.rate, mask_dims=f"unit_{k}")
                width = next_width
            w = pm.Normal("w", 0, _OUTPUT_GAIN * self.prior_scale / np.sqrt(width), dims=dims["w"])
            h = self.y_mean + self.y_scale * (pm.Normal("intercept", 0, 2.5) + units @ w)
            if self.family == "normal":
                pm.Normal("y", h, pm.HalfNormal("sigma", self.y_scale), observed=y, dims="obs")
            else:
                pm.Bernoulli("y", logit_p=h, observed=y, dims="obs")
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
