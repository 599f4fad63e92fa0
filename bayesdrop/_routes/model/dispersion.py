"""Which of a model's variables set a likelihood's dispersion, and nothing else.

One is found for each argument of dispersion, by trying a small shift of each variable that leads to
it. A shift must change every row's dispersion about alike, and leave its location, and any weights
or bounds, as they are. So where σ has a predictor of its own, it is the intercept that moves.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.transforms import CholeskyCovPacked
from pymc.logprob.transforms import ChainedTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable, get_scaling
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, explicit_graph_inputs
from pytensor.scalar import Exp

from bayesdrop._graph.evaluation import (
    NotApplicable,
    current_value,
    downstream,
    is_draw,
    is_elemwise,
    shape_of,
    substitute,
)
from bayesdrop._graph.mask import is_mask, parameters_of, rates_of
from bayesdrop._graph.weighted import WeightedRV
from bayesdrop._routes.model.over_draws import interpreted
from bayesdrop._stage.calibration import Draws, Shift

_TRIAL = 0.01
_MOST_ENTRIES = 200  # that are tried one by one, for an intercept among other coefficients


class Roles(NamedTuple):
    """The parameters of a distribution, as graphs."""

    spreads: Sequence[Variable]  # each is positive
    locations: Sequence[Variable]  # ways to state one location, of which any may be the one held
    others: Sequence[Variable] = ()


def _location_scale(mu: Any, sigma: Any, *others: Any) -> Roles:
    return Roles([sigma], [mu], others)


def _by_concentration(a: Any) -> Roles:
    return Roles([a.sum(-1)], [a / a.sum(-1, keepdims=True)])


def _variances(matrix: Any) -> Any:
    return pt.diagonal(matrix, axis1=-2, axis2=-1)


_ADDITIVE = "normal", "laplace", "logistic", "cauchy", "gumbel", "moyal", "skewnormal"
# By the name of PyMC's random Op, from its parameters.
_ROLES: dict[str, Callable[..., Roles]] = {
    **dict.fromkeys((*_ADDITIVE, "truncated_normal", "vonmises"), _location_scale),
    "t": lambda nu, mu, sigma: Roles([sigma, nu], [mu]),
    "skewstudentt": lambda a, b, mu, sigma: Roles([sigma], [mu], [a, b]),
    "asymmetriclaplace": lambda b, kappa, mu: Roles([b], [mu], [kappa]),
    "exgaussian": lambda mu, sigma, nu: Roles([sigma], [mu], [nu]),
    "lognormal": lambda mu, sigma: Roles([sigma], [mu, mu + sigma**2 / 2]),
    "wald": lambda mu, lam, shift: Roles([lam], [mu], [shift]),
    "gamma": lambda shape, scale: Roles([shape], [shape * scale]),
    "invgamma": lambda a, b: Roles([a], [b / (a - 1), b / a]),
    # By its scale, its mean, or its hazard.
    "weibull": lambda k, scale: Roles([k], [scale, scale * pt.gamma(1 + 1 / k), scale**k]),
    "beta": lambda a, b: Roles([a + b], [a / (a + b)]),
    "beta_binomial": lambda n, a, b: Roles([a + b], [a / (a + b)]),
    "negative_binomial": lambda n, p: Roles([n], [n * (1 - p) / p]),
    "dirichlet": _by_concentration,
    "dirichlet_multinomial": lambda n, a: _by_concentration(a),
    "multivariate_normal": lambda mu, cov: Roles([_variances(cov)], [mu]),
    "multivariate_studentt": lambda nu, mu, scale: Roles([_variances(scale), nu], [mu]),
}


class Dispersions(NamedTuple):
    shifts: dict[str, Shift]
    entangled: list[str]  # variables that set a dispersion, but cannot move without the location

    @property
    def doubt(self) -> str:
        if not self.entangled:
            return ""
        return (
            f"{self.entangled} absorbed the noise of the masks, and cannot be corrected without "
            "moving the location too. Write the likelihood in terms of its mean and a parameter "
            "of dispersion that has no other use."
        )


def find_dispersions(model: pm.Model, draws: Draws) -> Dispersions:
    """Of the likelihoods that a mask reaches."""
    stand_ins = {rv: rv.type(rv.name) for rv in model.basic_RVs}
    masks = [stand_ins[rv] for rv in model.free_RVs if is_mask(rv) and rates_of(rv).any()]
    used = set(ancestors(model.observed_RVs, blockers=model.free_RVs))
    steps = {
        rv.name: step
        for rv in model.free_RVs
        if rv in used and (step := shift_of(model, rv) or _joint_shift(model, rv, draws))
    }
    scales = {
        name
        for name, step in steps.items()
        if step.upper is None and step.lower is not None and np.min(step.lower) >= 0
    }
    roles, spreads = [], []
    for rv in model.observed_RVs:
        own = substitute(unscaled(rv), {var: v for var, v in stand_ins.items() if var is not rv})
        roles += (parts := list(_roles(own, masks, scales)))
        spreads += [s for r in parts for s in r.spreads] if _is_masked(own, masks) else []
    leading = {var.name for var in ancestors(spreads) if var.owner is None}
    movable = {name: step for name, step in steps.items() if name in leading}
    leading_variables = leading & {rv.name for rv in parameters_of(model) if rv.dtype[0] == "f"}
    if not movable:
        return Dispersions({}, sorted(leading_variables if _any_unmasked(spreads, masks) else ()))

    held = [r.locations for r in roles if r.locations] + [[v] for r in roles for v in r.others]
    inputs, evaluate = interpreted(graphs := [*spreads, *(way for ways in held for way in ways)])
    point = {var.name: np.asarray(_value(model, var.name, draws), var.dtype) for var in inputs}
    before = evaluate(*point.values())

    def changes(name: str, shift: Shift) -> list[np.ndarray]:
        """In the log of each spread's elements; none if the shift moves anything else."""
        moved = shift._replace(by=_TRIAL)(point[name][None])[0].astype(point[name].dtype)
        pairs = list(zip(before, evaluate(*(point | {name: moved}).values()), strict=True))
        is_same = {
            way: np.allclose(*pair, 1e-5, 0) for way, pair in zip(graphs, pairs, strict=True)
        }
        stays = all(any(map(is_same.get, ways)) for ways in held)
        with np.errstate(all="ignore"):
            return [stays * np.nan_to_num(np.log(b / a)[a != 0]) for a, b in pairs[: len(spreads)]]

    # Of equals the smallest is first, which is an intercept rather than the effects about it.
    trials = sorted(movable.items(), key=lambda pair: point[pair[0]].size)
    found = [changes(*trial) for trial in trials]
    if any(max(_evenness(each[k]) for each in found) < 1 for k in range(len(spreads))):
        entries = [
            (name, shift._replace(entry=k))
            for name, shift in trials
            if 1 < point[name].size <= _MOST_ENTRIES and shift.lower is shift.upper is None
            for k in range(point[name].size)
        ]
        trials, found = trials + entries, found + [changes(*trial) for trial in entries]
    shifts: dict[str, Shift] = {}
    entangled = set()
    for k, spread in enumerate(spreads):
        chosen = _covering([each[k] for each in found])
        for name, shift in (trials[place] for place in chosen):
            shifts.setdefault(name, shift)
        if not chosen and not _is_masked(spread, masks):
            entangled |= {var.name for var in ancestors([spread])} & leading_variables
    return Dispersions(shifts, sorted(entangled))


def _evenness(changes: np.ndarray) -> float:
    """1 if they are all alike, and less as they vary or as some are 0."""
    if not changes.size:
        return 0.0
    return round(changes.sum() ** 2 / changes.size / (np.sum(changes**2) + 1e-12 * changes.size), 2)


def _covering(changes: Sequence[np.ndarray]) -> list[int]:
    """Which trials to take so that each element moves, as where every site has its own σ."""
    chosen, is_left = [], np.ones(len(changes[0]), bool)
    while is_left.any():
        best = int(np.argmax([_evenness(each[is_left]) for each in changes]))
        is_moved = is_left & (np.abs(changes[best]) > 1e-9)
        if _evenness(changes[best][is_moved]) < 0.5:
            break
        chosen.append(best)
        is_left &= ~is_moved
    return chosen


def unscaled(rv: Variable) -> Variable:
    """Without the rows' weights or the factor of `total_size`, which scale only its density."""
    return (
        rv.owner.inputs[0] if isinstance(rv.owner.op, WeightedRV | MinibatchRandomVariable) else rv
    )


def total_size_factor(rv: Variable) -> float:
    """`total_size` multiplies a row's weight in the fit, but not the density that predicts it."""
    if not isinstance(rv.owner.op, MinibatchRandomVariable):
        return 1.0
    return float(current_value(get_scaling(rv.owner.inputs[1:], pt.as_tensor(shape_of(rv)))))


def _value(model: pm.Model, name: str, draws: Draws) -> Any:
    if is_mask(rv := model[name]):
        return np.broadcast_to(1 - rates_of(rv), shape_of(rv))
    return draws[name][0] if name in draws else current_value(model.rvs_to_values[rv])


def additive_location(rv: Variable) -> Variable | None:
    """If `rv` is a location plus noise on the whole line, that location, in the shape of `rv`."""
    if (name := getattr(rv.owner.op, "name", "")) not in (*_ADDITIVE, "t"):
        return None
    [location] = _ROLES[name](*rv.owner.op.dist_params(rv.owner)).locations
    return pt.broadcast_to(location, shape_of(rv))


def _roles(rv: Variable, masks: Sequence[Variable], scales: set[str]) -> Iterator[Roles]:
    """Of `rv`, and of what it mixes, censors or truncates. `scales` name the positive variables."""
    node, op = rv.owner, rv.owner.op
    if base := getattr(op, "base_rv_op", None):
        yield from _roles(base.make_node(*node.inputs[:-2]).default_output(), masks, scales)
        yield Roles([], [], node.inputs[-2:])
        return
    if isinstance(op, CustomSymbolicDistRV) and is_draw(
        inner := op.fgraph.bind(node.inputs)[rv.index]
    ):
        yield from _roles(inner, masks, scales)
        return
    has_signature = not isinstance(op, pm.SymbolicRandomVariable) or op.extended_signature
    params = op.dist_params(node) if has_signature else node.inputs
    params = [var for var in params if isinstance(var, pt.TensorVariable)]
    if (name := getattr(op, "name", None)) in _ROLES:
        yield _ROLES[name](*params)
        return
    for part in (part for var in params for part in ancestors([var]) if _is_part(part, var)):
        yield from _roles(part, masks, scales)
    # Of any other distribution: a positive parameter with no mask, beside one with a mask.
    own = [var for var in params if not any(map(is_draw, ancestors([var])))]
    plain = [var for var in own if not _is_masked(var, masks)]
    spreads = [var for var in plain if len(plain) < len(own) and _is_positive(var, scales)]
    if isinstance(op, CustomDistRV) and len(plain) < len(own):
        # Only its author knows what each does, so any may be a log scale. All are fitted to rows
        # that are left out, which also sets right one that is no dispersion.
        free = [var for var in plain if list(explicit_graph_inputs([var])) and var not in spreads]
        yield Roles([*spreads, *map(pt.exp, free)], [], [var for var in own if var not in plain])
    else:
        yield Roles(spreads, [], [var for var in own if var not in spreads])


def _is_positive(graph: Variable, scales: set[str]) -> bool:
    """Whether it is made of exponentials and of variables that are positive."""
    powers = [var for var in ancestors([graph]) if is_elemwise(var, Exp)]
    inputs = set(explicit_graph_inputs([graph])) & set(ancestors([graph], powers))
    return bool(powers or inputs) and all(var.name in scales for var in inputs)


def _is_part(var: Variable, parameter: Variable) -> bool:
    """Whether `var` is the distribution that `parameter` is, but for its shape."""
    if var.name or not (is_draw(var) and isinstance(var, pt.TensorVariable)):
        return False
    inner = (v for v in ancestors([parameter], blockers=[var]) if v is not var)
    return not any(map(is_draw, inner))


def _any_unmasked(graphs: Sequence[Variable], masks: Sequence[Variable]) -> bool:
    return not all(_is_masked(graph, masks) for graph in graphs)


def _is_masked(graph: Variable, masks: Sequence[Variable]) -> bool:
    return graph in downstream(masks, [graph])


def shift_of(model: pm.Model, rv: Variable) -> Shift | None:
    """None for a variable that is discrete, or whose entries or bounds depend on others."""
    transform = model.rvs_to_transforms[rv]
    if not rv.dtype.startswith("float") or is_mask(rv):
        return None
    if isinstance(transform, CholeskyCovPacked):
        return Shift()
    if transform is None:
        return Shift(lower=None)
    with suppress(NotApplicable):
        if not transform.ndim_supp and not isinstance(transform, ChainedTransform):
            ends = (pt.constant(end, dtype="float64") for end in (-np.inf, np.inf))
            lower, upper = (current_value(transform.backward(e, *rv.owner.inputs)) for e in ends)
            if all(np.isfinite(bound).all() or np.isinf(bound).all() for bound in (lower, upper)):
                return Shift(0.0, _as_bound(lower), _as_bound(upper))
    return None


def _as_bound(values: np.ndarray) -> Any:
    if np.isinf(values).all():
        return None
    return float(np.ravel(values)[0]) if np.ptp(values) == 0 else values.tolist()


def _joint_shift(model: pm.Model, rv: Variable, draws: Draws) -> Shift | None:
    """For entries that are tied, as ordered ones or a covariance's are: one that keeps the tie."""
    transform = model.rvs_to_transforms[rv]
    if transform is None or rv.name not in draws:
        return None
    values = draws[rv.name][:1]
    is_scale = (draws[rv.name] > 0).all() or rv.ndim > 1
    shift = Shift() if is_scale else Shift(lower=None)
    moved = pt.constant(shift._replace(by=_TRIAL)(values)[0])
    with suppress(NotApplicable, NotImplementedError):
        back = transform.backward(transform.forward(moved, *rv.owner.inputs), *rv.owner.inputs)
        return shift if np.allclose(current_value(back), moved.data, 1e-6, 0) else None
    return None
