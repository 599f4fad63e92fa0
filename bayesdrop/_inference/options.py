"""A method's options, checked before anything is compiled."""

from collections.abc import Mapping
from importlib import import_module
from numbers import Real
from typing import Any

import pymc as pm
from pymc.util import get_untransformed_name, is_transformed_name

from bayesdrop._graph.choices import EXPECTATIONS
from bayesdrop._graph.mask import node_names
from bayesdrop._graph.plan import Plan
from bayesdrop._inference.methods import OPTIONS
from bayesdrop._inference.surrogate import BATCHES
from bayesdrop._numerics.arguments import check_choice, check_count, check_n_masks
from bayesdrop._numerics.extras import needs_extra
from bayesdrop.exceptions import _warn

# Leaving these behind when switching methods cannot change a result, so it only warns.
_HARMLESS = ("tune", "cores")


def check_options(method: str, given: Mapping[str, Any], model: pm.Model) -> dict[str, Any]:
    """The options that were set, once each is known to suit `method`."""
    options = {name: value for name, value in given.items() if value is not None}
    for name in sorted(options.keys() - OPTIONS[method]):
        if name not in _HARMLESS:
            raise TypeError(
                f"method={method!r} takes no option {name!r}. Its options are "
                f"{', '.join(sorted(OPTIONS[method]))}."
            )
        _warn(f"`{name}` has no effect with method={method!r}, which runs no chains.")
        del options[name]
    for name, least in (("tune", 0), ("cores", 1), ("max_treedepth", 1), ("max_iterations", 1)):
        check_count(name, options.get(name, least), least)
    check_choice("covariance", options.get("covariance", "full"), ("full", "diagonal"))
    check_n_masks(options.get("n_masks", BATCHES), BATCHES if method == "step" else 2)
    if not (isinstance(goal := options.get("target_accept", 0.8), Real) and 0 < float(goal) < 1):
        raise ValueError(f"target_accept must be a number between 0 and 1, not {goal!r}.")
    if not (isinstance(tolerance := options.get("tolerance", 1), Real) and float(tolerance) > 0):
        raise ValueError(f"tolerance must be a positive number of sds, not {tolerance!r}.")
    if method == "step" and options.get("nuts_sampler", "pymc") != "pymc":
        raise ValueError(
            f"nuts_sampler={options['nuts_sampler']!r} cannot run the step, which wraps PyMC's own "
            "NUTS. Leave it out, or use method='nuts'."
        )
    with needs_extra("jax"):
        for name, module in (("nuts_sampler", "numpyro"), ("backend", "jax")):
            if options.get(name) == module:
                import_module(module)
    return options | _by_name(options, model)


def check_expectation(expectation: Any, method: str) -> None:
    if check_choice("expectation", expectation, EXPECTATIONS) == "gaussian" and method == "step":
        raise ValueError(
            "expectation='gaussian' would make the step's correction an approximation. Use "
            "'auto', or `bd.sample(method='nuts', expectation='gaussian')` to approximate."
        )


def take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove those of the names that are among the options, and return them."""
    return {name: options.pop(name) for name in names if name in options}


def warn_of_unused_masks(n_masks: int | None, plan: Plan) -> None:
    if n_masks is not None and not plan.sampled:
        _warn("`n_masks` has no effect, since no term of this model is averaged by sampling.")


def _by_name(options: Mapping[str, Any], model: pm.Model) -> dict[str, Any]:
    """Options that name variables, checked and made to outlive the copying of the model."""
    hidden = node_names(model.free_RVs)
    free = [rv.name for rv in model.free_RVs if rv.name not in hidden]
    if not free:
        raise ValueError("The model has no free variable to infer, apart from any masks.")
    found: dict[str, Any] = {}
    if (names := options.get("var_names")) is not None:
        known = [var.name for var in model.unobserved_RVs if var.name not in hidden]
        names = [names] if isinstance(names, str) else names
        if not len(names):
            raise ValueError(f"`var_names` must name at least one of {known}.")
        found["var_names"] = [check_choice("Each of var_names", name, known) for name in names]
    if (initvals := options.get("initvals")) is not None:
        if isinstance(initvals, Mapping):
            found["initvals"] = _named_values(initvals, free)
        else:
            found["initvals"] = [each and _named_values(each, free) for each in initvals]
    return found


def _named_values(initvals: Mapping[Any, Any], free: list[str]) -> dict[str, Any]:
    named = {getattr(key, "name", key): value for key, value in initvals.items()}
    for name in named:
        plain = get_untransformed_name(name) if is_transformed_name(name) else name
        check_choice("Each key of initvals", plain, free)
    return named
