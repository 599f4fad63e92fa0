"""Each call that follows a fit, beside PyMC's on the same draws, for small and large real models.

    python -m benchmarks.after_fit [NAME ...]

Ours has dropout at rate 0.3, and so also averages the likelihood over masks. PyMC's model has
none. Each time is the quicker of two calls, so whatever PyMC compiles is in its cache.
"""

import logging
import sys
import warnings
from functools import partial

import arviz as az
import numpy as np
import pymc as pm

import bayesdrop as bd
from benchmarks import first_answer as small
from benchmarks.timing import best_times

DRAWS, NEW_ROWS = 500, 1000


def hurdle(h, y):
    pm.HurdlePoisson("y", pm.Beta("psi", 2, 2), pm.math.exp(h), observed=y, shape=h.shape)


MODELS = {name: small.MODELS[name] for name in ("logistic", "student_t", "hierarchy")} | {
    "hurdle": (hurdle, ("lme4 grouseticks", "TICKS", "YEAR HEIGHT", "LOCATION")),
    "large_logistic": (
        small.logistic,
        ("AER HealthInsurance", "insurance", "health age gender married family region education"),
    ),
    "large_student_t": (
        small.student_t,
        ("AER CPS1988", "wage", "education experience ethnicity smsa region parttime"),
    ),
    "large_hierarchy": (small.normal, ("mlmRev Chem97", "score", "gender age gcsescore", "lea")),
}


def calls(name):
    """Ours and PyMC's, by what they do."""
    (model, new), (plain, _) = (small.build(*MODELS[name], rate) for rate in (small.RATE, None))
    new = {key: np.resize(values, (NEW_ROWS, *values.shape[1:])) for key, values in new.items()}
    idata = bd.sample(DRAWS, model=model, **small.OPTIONS)
    draws = idata["posterior"].to_dataset()[[rv.name for rv in plain.free_RVs]]
    theirs = type(idata).from_dict({"posterior": draws})
    quietly = {"model": plain, "progressbar": False}
    simulate = partial(pm.sample_posterior_predictive, theirs, **quietly)

    def likelihood():
        return pm.compute_log_likelihood(theirs.copy(), **quietly)

    def at_new_rows():
        old = {key: plain[key].get_value() for key in new}
        pm.set_data(new, model=plain)
        simulate(predictions=True)
        pm.set_data(old, model=plain)

    found = {
        "predict": (partial(bd.predict, idata, model=model), simulate),
        "new rows": (partial(bd.predict, idata, model=model, data=new), at_new_rows),
        "log-likelihood": (
            lambda: bd.compute_log_likelihood(idata.copy(), model=model),
            likelihood,
        ),
        "log prior": (
            lambda: bd.compute_log_prior(idata.copy(), model=model),
            lambda: pm.stats.compute_log_prior(theirs.copy(), **quietly),
        ),
        "loo": (partial(bd.loo, idata, model=model), lambda: az.loo(likelihood())),
    }
    if "group" in new:  # PyMC has no such call, so its seen groups stand in.
        labels = {"groups": [f"new {k}" for k in model.coords["groups"]]}
        unseen = partial(bd.predict, idata, model=model, data=new, coords=labels)
        found["new groups"] = unseen, at_new_rows
    return len(model["X"].get_value()), found


def main(names):
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel("ERROR")
    for name in names or MODELS:
        rows, pairs = calls(name)
        for call, pair in pairs.items():
            ours, theirs = best_times(*pair, rounds=2, repeat=1)
            cells = f"{ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f}"
            print(f"| {name} | {rows} | {call} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
