"""A GLM's direct methods, which run on arrays and compile no graph: which applies, and its run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders.base import by_chain
from bayesdrop._families.family import coords_of
from bayesdrop._inference.results import make_result
from bayesdrop._regression.design.row_blocks import LARGEST_FACTOR
from bayesdrop._regression.drawing.collapsed import draw_collapsed
from bayesdrop._regression.drawing.laplace_draws import laplace_draws
from bayesdrop._regression.model.problem import Problem, Shrinkage
from bayesdrop._regression.precision.grouped import Grouped
from bayesdrop.exceptions import (
    ApproximationWarning,
    ConvergenceWarning,
    UnsupportedModelError,
    _warn,
)


class _Method(NamedTuple):
    applies: Callable[[Problem], bool]
    needs: str


DIRECT = {
    "conjugate": _Method(
        lambda p: p.family.conjugate and not p.predictor.factors,
        "family='normal', no groups and an exact expectation",
    ),
    "collapsed": _Method(
        lambda p: p.family.conjugate and p.form is Grouped,
        "family='normal', groups and an exact expectation; and, besides the largest factor, "
        "fewer coefficients than rows and than 4,000",
    ),
    "laplace": _Method(
        lambda p: not p.predictor.factors or p.design.uneliminated < LARGEST_FACTOR,
        "fewer than 4,000 coefficients besides the largest factor's",
    ),
}


def pick_direct(problem: Problem, method: str, expectation: str, options: dict[str, Any]) -> str:
    """The direct method that answers this call, or "" if one of `bd.sample`'s does."""
    grouped, closed = bool(problem.predictor.factors), expectation in ("auto", "exact", "gaussian")
    given = {name for name, value in options.items() if value is not None} - {"quiet", "var_names"}
    if grouped and method in ("auto", "laplace") and given - {"cores"}:
        return ""  # With groups, an option of one of the general methods asks for that method.
    if method == "laplace" and (not closed or (grouped and problem.family.conjugate)):
        return ""
    able = [name for name, own in DIRECT.items() if closed and own.applies(problem)]
    if method == "auto":  # which takes no approximation
        method = next((name for name in able if name != "laplace"), "")
        given -= {"cores"} if grouped else set()
    if method not in DIRECT:
        return ""
    if method not in able:
        needs = DIRECT[method].needs
        raise UnsupportedModelError(f"method={method!r} needs {needs}. Use method='auto'.")
    for name in sorted(given):
        if name not in ("tune", "cores"):
            raise TypeError(
                f"A GLM's method={method!r} takes no option {name!r}. For the general methods "
                "and their options, call bd.sample(model=glm.model)."
            )
        _warn(f"`{name}` has no effect with method={method!r}, which is not tuned or parallel.")
    return method


def fit_directly(
    problem: Problem,
    shrinkage: Shrinkage,
    method: str,
    expectation: str,
    size: tuple[int, int],
    obs: NDArray,
    rng: np.random.Generator,
    conjugate: Any,
) -> xr.DataTree:
    """`size` is (chains, draws), `obs` labels the rows, and `conjugate` is that method's fit."""
    family, shapes, count = problem.family, problem.shapes(), size[0] * size[1]
    gaussian = expectation == "gaussian" and not family.conjugate
    if family.per_class and shrinkage.rates.any() and not gaussian:
        gaussian = True
        reason = f"The {family.name} likelihood of 'y' has no exact expectation"
        if expectation == "exact":
            raise UnsupportedModelError(f"{reason}. Use expectation='gaussian' or 'auto'.")
        _warn(
            f"{reason}, so Laplace's method used the Gaussian approximation for all but "
            "each row's two largest terms. method='step' corrects it; "
            "expectation='gaussian' accepts it.",
            ApproximationWarning,
        )
    attrs: dict[str, Any] = {}
    if method == "laplace":
        draws, attrs = laplace_draws(problem, shrinkage, gaussian, count, rng)
    elif method == "conjugate":
        draws = conjugate.draw(count, rng)
    else:
        draws, accepted = draw_collapsed(problem, shrinkage, *size, rng)
    idata = make_result(
        draws,
        chains=size[0],
        method=method,
        expectation="gaussian" if gaussian else "exact",
        observed_data={"y": family.observed(problem.response)},
        dims={name: list(dims) for name, dims in shapes.items()} | {"y": ["obs"]},
        coords={**coords_of(shapes), "obs": obs},
        attrs=attrs,
    )
    if method == "collapsed":
        # It cannot diverge, but programs that check a sampler's result look for that.
        stats = {"accepted": accepted, "diverging": np.zeros_like(accepted)}
        idata["sample_stats"] = by_chain(idata, stats)
        _check_mixing(idata, [factor.sd for factor in problem.predictor.factors])
    return idata


def with_variables(idata: xr.DataTree, names: Any) -> xr.DataTree:
    """With only these in its posterior, as `var_names` asks; None keeps all."""
    if names is not None:
        posterior = idata["posterior"].to_dataset()
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in posterior]:
            raise ValueError(f"var_names has {unknown}, but the variables are {list(posterior)}.")
        idata["posterior"] = posterior[names]
    return idata


def _check_mixing(idata: xr.DataTree, names: list[str]) -> None:
    from arviz_stats.base import array_stats

    for name in names if idata["posterior"].sizes["draw"] >= 100 else []:
        values = idata["posterior"][name].to_numpy()
        if (effective := float(array_stats.ess(values))) < values.size / 25:
            _warn(
                f"The chains may not have converged: {name!r} has {effective:.0f} effective draws "
                f"of {values.size}. Factors may be confounded; try method='nuts'.",
                ConvergenceWarning,
            )
