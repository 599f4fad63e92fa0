"""`Family`: all that the package knows about one likelihood, log q(y | h) for a predictor h.

Formulas take an array namespace `xp`, either `formulas.NUMPY` or the graph layer's PyTensor twin,
and spellings take PyMC as `pm`. So each is written once, and this folder imports neither library.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesdrop._families.response import Link, Response, Support

FAMILIES: dict[str, "Family"] = {}  # The package's __init__ fills it.

# The variables of a posterior: each one's dims, with their labels.
type Shapes = dict[str, dict[str, Sequence[Any]]]


def coords_of(shapes: Shapes) -> dict[str, Sequence[Any]]:
    return {dim: as_coordinate(labels) for dims in shapes.values() for dim, labels in dims.items()}


def as_coordinate(labels: Sequence[Any]) -> Sequence[Any]:
    """Such that NumPy and netCDF round no id: as text, if no 64-bit type holds them all."""
    if not any(isinstance(label, int) and abs(label) >= 2**53 for label in labels):
        return labels
    for kind in map(np.iinfo, (np.int64, np.uint64)):
        if all(isinstance(label, int) and kind.min <= label <= kind.max for label in labels):
            return list(np.array(labels, kind.dtype))
    return list(map(str, labels))


class Curve(NamedTuple):
    """weight · shape(sign · h + shift)."""

    shape: Literal["square", "exp", "softplus"]
    weight: Any
    shift: Any = 0.0
    sign: int = 1


class Expansion(NamedTuple):
    """log q(y | h) = constant + slope · h + Σ curves.

    With large counts these parts are far larger than their sum, so E log q is computed as
    log q(y | μ) + Σ weight · gap, where a curve's gap is its mean less its value at μ. A family
    whose weights are at most 1 gives its `constant`, and is computed as written, which is faster.
    """

    slope: Any
    curves: Sequence[Curve]
    constant: Any = None


class Expected(NamedTuple):
    """E log q(yᵢ | hᵢ) by row, and the gradient of its weighted sum."""

    rows: np.ndarray
    d_mu: np.ndarray  # by row, unweighted
    curvature: np.ndarray  # −∂²/∂μ² by row, unweighted
    d_w: np.ndarray  # through the dropout terms only, not through μ
    d_params: dict[str, np.ndarray]
    capped: int  # how many rows were past the kernel's cost cap


@dataclass(frozen=True)
class Parameter:
    """A further parameter of a family. Its log or logit, the *free* value, has a normal prior."""

    name: str
    mean: float = 0.0
    sd: float = 3.0
    scale: Literal["log", "logit"] = "log"
    guess: float | None = None  # the free value from which to seek the mode, if not `mean`
    floor: float = 0.0  # On the log scale, the free value is the log of its excess over this.

    def shapes(self) -> Shapes:
        """Its variables in the posterior."""
        return {self.name: {}}

    @property
    def argument(self) -> str:
        """The variable that the family's formulas take."""
        return list(self.shapes())[-1]

    @property
    def is_dispersion(self) -> bool:
        """Whether it absorbs the masks' noise, and so is corrected at the test stage."""
        return self.scale == "log" and self.shapes() == {self.name: {}}

    def start(self, response: Response) -> tuple[NDArray, NDArray]:
        """Free values from which to seek the mode, and roughly their precision given the data."""
        guess = self.mean if self.guess is None else self.guess
        return np.array([guess]), np.array([response.weights.sum() / 4])

    def variables(self, free: NDArray) -> dict[str, NDArray]:
        """From free values along the last axis, which may be complex."""
        free = free[..., 0]
        if self.scale == "logit":
            return {self.name: 1 / (1 + np.exp(-free))}
        return {self.name: self.floor + np.exp(free)}

    def free(self, values: NDArray) -> NDArray:
        return np.log(values - self.floor) if self.scale == "log" else special.logit(values)

    def prior(self, pm: Any) -> Any:
        """Add it to the enclosing model, and return what the formulas take."""
        if self.floor:
            return pm.CustomDist(
                self.name,
                self.mean,
                self.sd,
                dist=lambda mu, sd, size: self.floor + pm.LogNormal.dist(mu, sd, size=size),
                support_point=lambda rv, size, mu, sd: self.floor + pm.math.exp(mu + 0 * sd),
                class_name="ShiftedLogNormal",
                default_transform=pm.distributions.transforms.Interval(self.floor, None),
            )
        law = pm.LogNormal if self.scale == "log" else pm.LogitNormal
        return law(self.name, mu=self.mean, sigma=self.sd)


@dataclass(frozen=True)
class Family:
    """Below, m is the inverse link of h, and `params` are the further parameters by name.

    `xp` is NumPy or PyTensor. PyMC is passed in as `pm`, so that the estimators start without it.
    Derivatives in `params` are taken by a complex step, so `log_density` must accept complex
    numbers. A parameter on the log scale is calibrated as a dispersion.
    """

    name: str
    support: Support
    link: Link
    # (xp, y, h, **params) -> log q(y | h), in a form that keeps its digits
    log_density: Callable[..., Any]
    # (rng, m, **params) -> a random y for each m
    draw: Callable[..., NDArray]
    # (pm, h, **params, observed=, dims=) adds the variable "y" to the enclosing model
    observe: Callable[..., Any]

    parameters: Callable[[Response], Sequence[Parameter]] = lambda response: ()
    takes_trials: bool = False  # If so, `params` include the user's `trials`.
    # (m, **params) -> the mean of y as "mu", and whatever else a prediction should hold
    means: Callable[..., dict[str, NDArray]] = lambda m, **params: {"mu": m}
    # (xp, y, **params) -> whether they are possible together; by default, whether `params` > 0
    domain: Callable[..., Any] | None = None
    # Refuses data that lie in the support, but cannot be fitted.
    check: Callable[[Response], None] = lambda response: None
    # The lower bounds that keep the likelihood of these data bounded, by the parameter's name.
    floors: Callable[[Response], dict[str, float]] = lambda response: {}
    # If the posterior can have several modes: the predictor from which to seek the best.
    start: Callable[[Response], float] | None = None
    # About what one row says of h, per `unit` squared. It guides samplers, never the posterior.
    information: Callable[[Response], float] = lambda response: 1.0
    # (**params) -> about the distance in h over which the log density bends
    width: Callable[..., Any] = lambda **params: 1.0

    # (xp, y, **params) -> Expansion, if the expectation over masks has that closed form. Without
    # one it is found by quadrature, for which `log_density` must be smooth in h.
    expand: Any = None
    # To find that form in a hand-written model: the name of PyMC's random Op, and
    # (xp, *its parameters) -> (h, params)
    distribution: str = ""
    read: Any = None

    conjugate: bool = False  # y is h plus normal noise of sd `sigma`, by which the priors scale.
    per_class: bool = False  # A row has one predictor for each class.

    def valid(self, xp: Any, y: Any, **params: Any) -> Any:
        """Whether y and the parameters are in their domains."""
        rules = [self.domain(xp, y, **params)] if self.domain else [p > 0 for p in params.values()]
        return reduce(and_, rules, self.support.contains(y))

    def unit(self, response: Response) -> float:
        """The size of a large change in the predictor."""
        return response.spread if self.link.in_units_of_y else 1.0

    def observed(self, response: Response) -> NDArray:
        return response.y.astype(int) if self.support.whole else response.y

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.name,)  # Pickle cannot hold its lambdas.


def _registered(name: str) -> Family:
    return FAMILIES[name]
