"""Whether dropout helps each worked model, beside the same model at rate 0.

    python -m benchmarks.collection [NAME ...]

`select_rate` moves all of a model's nodes together. It scores rows that are left out, or for the
autoregression the last 45 years. Each line gives the best positive rate's lead over rate 0 in
total log density, with its standard error, so a lead that is within chance flatters dropout.
"""

import logging
import sys
import warnings
from importlib import import_module

from sklearn.model_selection import TimeSeriesSplit

import bayesdrop as bd
from models import NAMES

RATES = (0, 0.02, 0.1, 0.5)
OPTIONS = {"draws": 400, "chains": 2, "random_seed": 0, "progressbar": False}
FOLDS = {"autoregression": TimeSeriesSplit(3, test_size=15)}


def measure(name):
    module = import_module(f"models.{name}")
    model = module.build(*module.load())
    choice = bd.select_rate(model, RATES, cv=FOLDS.get(name), **OPTIONS)
    table = choice.table
    best = table["elpd"].drop(0).idxmax()
    # One of the two leads the table, so the other's `dse` is that of their difference.
    lead, error = table["elpd"][best] - table["elpd"][0], table["dse"][[0, best]].max()
    scored = "folds" if table["refitted"].any() else "leave-one-out"
    failed = table["unconverged"][[0, best]].sum()
    return (
        f"| {name} | {scored} | {choice.rate:g} | {best:g} | {lead:+.1f} ± {error:.1f} | {failed} |"
    )


def main(names):
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel("ERROR")
    print("| model | scored by | rate chosen | best positive rate | its lead | unconverged fits |")
    for name in names or [name for name in NAMES if name != "spike_and_slab"]:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
