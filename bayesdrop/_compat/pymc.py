"""What we use of PyMC that it does not promise to keep."""

import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import pymc as pm
from pymc.distributions.distribution import _support_point
from pymc.logprob.abstract import _logprob
from pymc.step_methods.compound import BlockedStep
from rich.progress import TextColumn
from rich.table import Column

# Decorators that give a class of random Ops its log density, and its starting value.
register_logp, register_support_point = _logprob.register, _support_point.register
# What `pm.sample` says, in a ValueError, when it is interrupted before its first draw.
NO_DRAWS = "Not enough samples to build a trace"


class NamedRV(pm.SymbolicRandomVariable):
    """A random Op that PyMC prints as its `label`."""

    label: str

    def __init_subclass__(cls) -> None:
        cls._print_name = cls.label, f"\\operatorname{{{cls.label}}}"


def is_computing_log_likelihood() -> bool:
    """PyMC then asks a plain copy of the model, as a sampler might, so only the caller shows it."""
    return any(
        f.f_code is pm.compute_log_likelihood.__code__ for f, _ in traceback.walk_stack(None)
    )


def without_initvals(model: pm.Model) -> pm.Model:
    """A shallow twin, which PyMC will turn into a graph. It refuses a model with initial values."""
    twin = object.__new__(pm.Model)
    twin.__dict__.update(vars(model), rvs_to_initial_values=dict.fromkeys(model.free_RVs))
    return twin


def clone_model_graph(graph: Any) -> tuple[Any, dict[Any, Any]]:
    """A copy of a model's graph that keeps its coords and dims, and each variable's twin in it."""
    clone, twins = graph.clone_get_equiv(check_integrity=False, attach_feature=False)
    clone._coords, clone._dim_lengths = dict(graph._coords), dict(graph._dim_lengths)
    return clone, twins


def as_logp_dlogp_func(function: Callable[..., Any]) -> Any:
    """A vector's log density and gradient, in the form that `pm.NUTS` takes for a model's own."""
    return SimpleNamespace(
        dtype="float64", _pytensor_function=function, _raveled_inputs=True, _extra_vars_shared={}
    )


class Step(BlockedStep):
    """A step method whose progress bar shows some of its statistics, and marks divergences."""

    # statistic -> its heading and its format
    shown: ClassVar[dict[str, tuple[str, str]]] = {}

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, Any]]:
        columns = [
            TextColumn(f"{{task.fields[{name}]:{spec}}}", table_column=Column(heading, ratio=1))
            for name, (heading, spec) in self.shown.items()
        ]
        return columns, {name: [0] * n_chains for name in self.shown}

    def _make_progressbar_update_functions(self) -> tuple[Any]:
        def update(stats: dict[str, Any]) -> dict[str, Any]:
            failing = stats.get("divergences", stats["diverging"]) > 0
            return {name: stats[name] for name in self.shown} | {"failing": failing}

        return (update,)
