"""Rewriting a scalar formula so that it keeps its digits far out in the tails.

Quadrature evaluates a density where no sampler of the plain model would. There log(1 − Φ(h)) is
−inf from h = 9 on, although its true value is about −44. Each rewrite here is an identity.
"""

import math
from typing import Any

import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Constant, Variable

from bayesdrop._graph.evaluation import is_elemwise

# Beyond this erfc underflows, and its asymptotic series is exact to rounding.
_ERFC_TAIL = 25.0
# Beyond this log erfc(x) is −x² to rounding.
_ERFC_FLAT = 1e10


def stabilised(var: Variable) -> Variable:
    """An equal of `var`, whose inputs are stable already."""
    args = var.owner.inputs
    found = None
    if is_elemwise(var, ps.Switch):
        if isinstance(args[0], Constant):
            return args[1] if args[0].data else args[2]
        # Bambi keeps a probability off 0 and 1 with where(p == 0, tiny, p) and its twin.
        is_guard = is_elemwise(args[0], ps.EQ) and args[0].owner.inputs[0] is args[2]
        if is_guard and _complement(args[2]) is not None:
            found = args[2]
    elif is_elemwise(var, ps.Log):
        found = _log(args[0])
    elif is_elemwise(var, ps.Log1p) and is_elemwise(args[0], ps.Neg):
        found = _log(_complement(args[0].owner.inputs[0]))
    elif is_elemwise(var, ps.Log1p):
        found = _log(1 + args[0])
    elif is_elemwise(var, ps.Log1mexp):
        found = _log_complement(args[0])
    elif is_elemwise(var, ps.GammaIncC) and _is(args[0], 1):  # The chance of a count of 0.
        found = pt.exp(-args[1])
    elif is_elemwise(var, ps.BetaInc) and _is(args[1], 1) and (log := _log(args[2])) is not None:
        found = pt.exp(args[0] * log)
    elif (lower := _log_subtrahend(var)) is not None:
        found = _log_between(args[0], lower, _log_complement(lower), _log_complement(args[0]))
    elif is_elemwise(var, ps.Sub) and _is(args[0], 1):
        found = _complement(args[1])
    elif (erf := _beside(var, ps.Add, 1)) is not None and is_elemwise(erf, ps.Erf):
        found = pt.erfc(-erf.owner.inputs[0])
    elif (erf := _halved(_beside(var, ps.Add, 0.5))) is not None and is_elemwise(erf, ps.Erf):
        found = 0.5 * pt.erfc(-erf.owner.inputs[0])
    elif is_elemwise(var, ps.TrueDiv, ps.Reciprocal):
        found = _logistic(args[0] if args[1:] else pt.constant(1), args[-1])
    return var if found is None else found


def _complement(p: Variable) -> Variable | None:
    """1 − p without a subtraction, if `p` is a distribution function that we know."""
    x: Any = p.owner.inputs[0] if p.owner else None
    if is_elemwise(p, ps.Sigmoid):
        return pt.sigmoid(-x)
    if is_elemwise(p, ps.Exp):
        return -pt.expm1(x)
    if is_elemwise(p, ps.Erf):
        return pt.erfc(x)
    if is_elemwise(p, ps.Neg) and is_elemwise(x, ps.Expm1):
        return pt.exp(x.owner.inputs[0])
    if (erfc := _halved(p)) is not None and is_elemwise(erfc, ps.Erfc):
        return 0.5 * pt.erfc(-erfc.owner.inputs[0])
    return None


def _log(var: Variable | None) -> Variable | None:
    """The log of a quantity that is positive by construction; else None."""
    if var is None or var.owner is None:
        return None
    x, *others = args = var.owner.inputs
    if is_elemwise(var, ps.Exp):
        return x
    if is_elemwise(var, ps.Sigmoid):
        return -pt.softplus(-x)
    if is_elemwise(var, ps.Erfc):
        return _log_erfc(x)
    if is_elemwise(var, ps.Neg) and is_elemwise(x, ps.Expm1):
        return pt.log1mexp(x.owner.inputs[0])
    if (power := _beside(var, ps.Add, 1)) is not None and is_elemwise(power, ps.Exp):
        return pt.softplus(power.owner.inputs[0])
    if is_elemwise(var, ps.Sub):
        return _log_between(*map(_log, (*args, _complement(args[1]), _complement(x))))
    if is_elemwise(var, ps.Switch):
        return _branchwise(var, _log, pt.log)
    if is_elemwise(var, ps.Reciprocal, ps.Pow) and (log := _log(x)) is not None:
        return others[0] * log if others else -log
    if is_elemwise(var, ps.Mul, ps.TrueDiv):
        logs: list[Any] = [_log(arg) for arg in args]
        # One factor may be of unknown sign: the product then has that sign too.
        if sum(log is None for log in logs) <= 1:
            logs = [
                pt.log(a.astype("float64")) if g is None else g
                for a, g in zip(args, logs, strict=True)
            ]
            return pt.add(*logs) if is_elemwise(var, ps.Mul) else logs[0] - logs[1]
    return None


def _log_complement(log_p: Variable) -> Variable | None:
    """log(1 − p), where PyMC finds a censored row's survival from the log of its cdf."""
    if is_elemwise(log_p, ps.Switch):
        return _branchwise(log_p, _log_complement, pt.log1mexp)
    if is_elemwise(log_p, ps.Neg) and is_elemwise(softplus := log_p.owner.inputs[0], ps.Softplus):
        return -pt.softplus(-softplus.owner.inputs[0])
    if is_elemwise(log_p, ps.Log1p):
        return _log(_negated(log_p.owner.inputs[0]))
    if is_elemwise(log_p, ps.Log) and is_elemwise(p := log_p.owner.inputs[0], ps.GammaIncC):
        return pt.log(pt.gammainc(*p.owner.inputs))
    return log_p.owner.inputs[0] if is_elemwise(log_p, ps.Log1mexp) else None


def _negated(var: Variable) -> Variable | None:
    """−`var`, if it is written with a minus sign in front."""
    if is_elemwise(var, ps.Mul, ps.TrueDiv):
        first = _negated(var.owner.inputs[0])
        return None if first is None else var.owner.op(first, *var.owner.inputs[1:])
    return var.owner.inputs[0] if is_elemwise(var, ps.Neg) else None


def _log_subtrahend(var: Variable) -> Variable | None:
    """b, if `var` is log(eᵃ − eᵇ) as a truncated density writes it: a + log1mexp(b − a)."""
    if is_elemwise(var, ps.Add) and var.owner.nin == 2:
        a, rest = var.owner.inputs
        if is_elemwise(rest, ps.Log1mexp) and is_elemwise(gap := rest.owner.inputs[0], ps.Sub):
            return gap.owner.inputs[0] if gap.owner.inputs[1] is a else None
    return None


def _branchwise(switch: Variable, stable: Any, plain: Any) -> Variable | None:
    condition, *branches = switch.owner.inputs
    found = [stable(branch) for branch in branches]
    if found == [None, None]:
        return None
    pairs = zip(branches, found, strict=True)
    return pt.where(condition, *(plain(b.astype("float64")) if f is None else f for b, f in pairs))


def _log_between(*logs: Any) -> Variable | None:
    """log(F(u) − F(l)) in whichever tail keeps the digits, from the logs of F(u), F(l), 1 − F(l)
    and 1 − F(u)."""
    if any(log is None for log in logs):
        return None
    larger, smaller = (pt.where(logs[0] > logs[2], logs[k + 2], logs[k]) for k in (0, 1))
    return larger + pt.log1mexp(smaller - larger)


def _log_erfc(x: Variable) -> Variable:
    """A compiled graph computes both branches, so they share one log and one division."""
    is_near, beyond = x < _ERFC_TAIL, pt.maximum(x, _ERFC_TAIL)
    far = pt.minimum(beyond, _ERFC_FLAT)
    square = pt.square(far)
    series = 105 / 16 + square * (-15 / 8 + square * (3 / 4 + square * (-1 / 2 + square)))
    scaled = series / (math.sqrt(math.pi) * far * pt.square(pt.square(square)))
    log = pt.log(pt.where(is_near, pt.erfc(pt.minimum(x, _ERFC_TAIL)), scaled))
    return log - pt.where(is_near, 0.0, pt.square(beyond))


def _logistic(top: Variable, bottom: Variable) -> Variable | None:
    """1 / (1 + eˣ) and eˣ / (1 + eˣ)."""
    power = _beside(bottom, ps.Add, 1)
    if power is None or not is_elemwise(power, ps.Exp):
        return None
    x = power.owner.inputs[0]
    if is_elemwise(top, ps.Exp) and top.owner.inputs[0] is x:
        return pt.sigmoid(x)
    return pt.sigmoid(-x) if _is(top, 1) else None


def _is(var: Variable, number: float) -> bool:
    return isinstance(var, Constant) and bool(var.data == number)


def _beside(var: Variable | None, op: type, number: float) -> Variable | None:
    """x, if `var` is `op` of x and `number` in either order."""
    if var is None or not is_elemwise(var, op) or len(var.owner.inputs) != 2:
        return None
    a, b = var.owner.inputs
    return b if _is(a, number) else a if _is(b, number) else None


def _halved(var: Variable | None) -> Variable | None:
    if var is not None and is_elemwise(var, ps.TrueDiv) and _is(var.owner.inputs[1], 2):
        return var.owner.inputs[0]
    return _beside(var, ps.Mul, 0.5)
