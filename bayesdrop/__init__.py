"""Exact Bayesian dropout for PyMC models.

Dropout trains a model on a thinned copy θ̃ of its parameters θ, in which a random mask has deleted
some entries. Its Bayesian form is the *dropout posterior*

    p(θ | y) ∝ q(θ) · exp E[ Σᵢ log q(yᵢ | θ̃) ],

where q is your model and the expectation E is over the masks. Predictions come from the
*test stage*, in which nothing is dropped, and a gain undoes the shrinkage.

Add a node to a PyMC model with `Dropout` and fit it with `sample`, or let `GLM` build the model
and choose the rate.

References
----------
Herlau, Mørup and Schmidt, "Bayesian Dropout", arXiv:1508.02905.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayesdrop._builders.base import load as load
    from bayesdrop._builders.glm import GLM as GLM
    from bayesdrop._builders.mlp import MLP as MLP
    from bayesdrop._builders.paths import plot_paths as plot_paths
    from bayesdrop._graph.average import average_masks as average_masks
    from bayesdrop._graph.model_edits import add_dropout as add_dropout
    from bayesdrop._graph.model_edits import learn_masks as learn_masks
    from bayesdrop._graph.model_edits import without_dropout as without_dropout
    from bayesdrop._graph.node import Dropout as Dropout
    from bayesdrop._inference.step import DropoutStep as DropoutStep
    from bayesdrop._regression.model.setting import Setting as Setting
    from bayesdrop._trade import compute_trade as compute_trade
    from bayesdrop._trade import plot_trade as plot_trade
    from bayesdrop._workflow.calibrated import calibrated as calibrated
    from bayesdrop._workflow.calibrated import score as score
    from bayesdrop._workflow.log_densities import compute_log_likelihood as compute_log_likelihood
    from bayesdrop._workflow.log_densities import compute_log_prior as compute_log_prior
    from bayesdrop._workflow.loo import loo as loo
    from bayesdrop._workflow.loo import loo_pit as loo_pit
    from bayesdrop._workflow.plots import plot_posteriors as plot_posteriors
    from bayesdrop._workflow.predict import predict as predict
    from bayesdrop._workflow.sample import sample as sample
    from bayesdrop._workflow.select_rate import select_rate as select_rate

__version__ = version("bayesdrop")

# Names load on first use, so that the scikit-learn estimators start without PyMC.
_HOMES = {
    "GLM": "_builders.glm",
    "load": "_builders.base",
    "Dropout": "_graph.node",
    "add_dropout": "_graph.model_edits",
    "average_masks": "_graph.average",
    "learn_masks": "_graph.model_edits",
    "Setting": "_regression.model.setting",
    "MLP": "_builders.mlp",
    "calibrated": "_workflow.calibrated",
    "score": "_workflow.calibrated",
    "loo": "_workflow.loo",
    "loo_pit": "_workflow.loo",
    "plot_paths": "_builders.paths",
    "plot_posteriors": "_workflow.plots",
    "plot_trade": "_trade",
    "compute_trade": "_trade",
    "predict": "_workflow.predict",
    "select_rate": "_workflow.select_rate",
    "without_dropout": "_graph.model_edits",
    "sample": "_workflow.sample",
    "compute_log_likelihood": "_workflow.log_densities",
    "compute_log_prior": "_workflow.log_densities",
    "DropoutStep": "_inference.step",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in ("bambi", "exceptions", "sklearn"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
