"""What exact dropout costs under a softmax, in effective draws a second.

python -m benchmarks.softmax [reference] [full] [masks]

In `reference` the first class has no weights. In `full` every class has, so only the prior holds
their mean, and NUTS on the plain model is slow. `masks` runs the step on fresh masks, which takes
several minutes. The default is the first two, with fewer draws of the second.
"""

import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from threadpoolctl import threadpool_limits

import bayesdrop as bd
from benchmarks.sampling import OPTIONS, effective_rates
from benchmarks.timing import report

ROWS, FEATURES, CLASSES, RATE = 2000, 50, 5, 0.3
WORK = f"Softmax {ROWS:,} x {FEATURES} x {CLASSES}"


def classifier(rate: float | None, *, has_reference: bool) -> pm.Model:
    """Standard normal features, and a true predictor of sd 1.5 for each class."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, FEATURES))
    truth = X @ rng.normal(size=(FEATURES, CLASSES)) * 1.5 / np.sqrt(FEATURES)
    y = np.argmax(truth + rng.gumbel(size=truth.shape), axis=1)
    with pm.Model() as model:
        w = pm.Normal("w", shape=(FEATURES, CLASSES - has_reference))
        w = w if rate is None else bd.Dropout("w_tilde", w, rate)
        h = pm.Normal("b", shape=CLASSES - has_reference) + X @ w
        h = pt.concatenate([pt.zeros((ROWS, 1)), h], axis=1) if has_reference else h
        pm.Categorical("y", logit_p=h, observed=y)
    return model


def rate_of(sample, model, **options) -> float:
    options = OPTIONS | {"random_seed": 0, "compute_convergence_checks": False} | options
    return effective_rates(sample(model=model, **options))[0]


def against_nutpie(part: str, **options) -> None:
    model, plain = (classifier(rate, has_reference=part == "reference") for rate in (RATE, None))
    ours = rate_of(bd.sample, model, **options)
    peer = rate_of(pm.sample, plain, nuts_sampler="nutpie", **options)
    report(f"{WORK}, {part}; nutpie, plain model", ours, peer, "ESS/s", ">= 0.25")


def against_masks() -> None:
    model = classifier(RATE, has_reference=False)
    masks = rate_of(bd.sample, model, method="step", expectation="monte_carlo")
    report(f"{WORK}; the step on fresh masks", rate_of(bd.sample, model), masks, "ESS/s", ">= 10")


PARTS = {
    "reference": lambda: against_nutpie("reference"),
    "full": lambda: against_nutpie("full", draws=1000 if sys.argv[1:] else 300),
    "masks": against_masks,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or ("reference", "full"):
        with threadpool_limits(1):  # For the peer too: each chain has one core.
            PARTS[name]()
