"""Record what a release promises: files that it saved, what they gave, and its signatures.

With the release installed, run ``python tests/release/record.py tests/release/NAME``. The tests
find every such folder. A folder is never written again, and nothing here uses a private name.
"""

import inspect
import json
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import sparse, special

import bayesdrop as bd

ROWS = 30
NEW = np.array([[0.0, 1.0], [-1.5, 0.0], [0.7, -0.4]])
REPEATS = 400

# Each file's builder, its form of X, and its arguments. "rows" names those with a value per row.
CASES = {
    "glm-normal": (bd.GLM, "frame", {"family": "normal", "rate": "cv"}, ()),
    "glm-normal-groups": (bd.GLM, "array", {"rate": 0.2, "group_rate": 0.1}, ("groups",)),
    "glm-bernoulli": (bd.GLM, "sparse", {"family": "bernoulli", "rate": "cv"}, ()),
    "glm-binomial": (bd.GLM, "array", {"family": "binomial", "rate": 0.3}, ("trials",)),
    "glm-poisson": (bd.GLM, "frame", {"family": "poisson", "rate": 0.3}, ("offset", "groups")),
    "glm-negative_binomial": (
        *(bd.GLM, "array"),
        *({"family": "negative_binomial", "rate": 0.3, "center": "mean"}, ("offset",)),
    ),
    "glm-gamma": (bd.GLM, "sparse", {"family": "gamma", "rate": 0.1, "prior_scale": 0.7}, ()),
    "glm-ordinal": (bd.GLM, "frame", {"family": "ordinal", "rate": 0.3}, ()),
    "glm-categorical": (bd.GLM, "array", {"family": "categorical", "rate": 0.1}, ()),
    "mlp-normal": (bd.MLP, "frame", {"hidden": (3,), "rate": 0.1}, ()),
    "mlp-bernoulli": (bd.MLP, "sparse", {"hidden": (3,), "family": "bernoulli"}, ()),
    "mlp-deep": (bd.MLP, "array", {"hidden": (3, 2), "rate": 0.0}, ()),
    # From format version 2.
    "glm-weights": (bd.GLM, "frame", {"family": "bernoulli", "weights": np.arange(ROWS) % 4}, ()),
    "glm-fractional-weights": (bd.GLM, "array", {"weights": 0.5 + np.arange(ROWS) / 20}, ()),
    "glm-factors": (bd.GLM, "array", {"group_rate": {"site": "cv", "year": 0.2}}, ("factors",)),
    "glm-missing": (bd.GLM, "gappy frame", {"rate": 0.2, "missing": "center"}, ()),
    "glm-never_drop": (bd.GLM, "frame", {"rate": 0.3, "never_drop": ["kind", "a/b"]}, ()),
    "glm-sparse-prior": (bd.GLM, "array", {"prior": "sparse"}, ()),
    "glm-sparse-prior-poisson": (
        *(bd.GLM, "sparse"),
        *({"family": "poisson", "prior": "sparse", "prior_scale": 0.5, "rate": 0.1}, ()),
    ),
    "glm-own-units": (bd.GLM, "wide array", {"prior": "normal"}, ()),
    "glm-padded-labels": (bd.GLM, "padded frame", {"rate": 0.1}, ("padded groups",)),
    "glm-student_t": (bd.GLM, "array", {"family": "student_t", "rate": 0.1}, ()),
    "glm-probit": (bd.GLM, "array", {"family": "probit", "rate": 0.3}, ()),
    "glm-beta": (bd.GLM, "frame", {"family": "beta", "rate": 0.2}, ()),
    "glm-exponential": (bd.GLM, "array", {"family": "exponential", "rate": 0.2}, ()),
    "glm-zero_inflated_poisson": (
        *(bd.GLM, "array"),
        *({"family": "zero_inflated_poisson", "rate": 0.2}, ("offset",)),
    ),
    "mlp-missing": (bd.MLP, "gappy frame", {"hidden": (3,), "missing": "center"}, ()),
    # From format version 3.
    "glm-row-labels": (bd.GLM, "labelled frame", {"rate": 0.3, "weights": np.arange(ROWS) % 4}, ()),
    "glm-setting": (bd.GLM, "array", {"setting": bd.Setting(rate=0.2, width=0.1, noise=1.5)}, ()),
    "glm-spared-factors": (bd.GLM, "array", {"family": "bernoulli"}, ("groups",)),
    "glm-wide": (bd.GLM, "wide array", {"family": "gamma", "rate": 0.3}, ()),
}


def inputs(name, values, repeats=1):
    """X and the other arguments by row, with each row of `values` repeated."""
    _, form, _, by_row = CASES[name]
    k = np.repeat(np.arange(len(values)), repeats)
    X = values[k]
    if form.endswith("frame"):
        kinds = np.array(["u", "u ", " w"] if form == "padded frame" else list("uvw"))
        X = pd.DataFrame({"größe": X[:, 0], "a/b": X[:, 1], "kind": kinds[k % 3]})
    if form == "gappy frame":
        X = X.assign(größe=X["größe"].mask(k % 5 == 1), kind=X["kind"].mask(k % 7 == 2), no=np.nan)
    if form == "labelled frame":
        X.index = [f"row {place}" for place in range(len(k))]
    if form == "wide array":  # As with principal components, the small columns are noise.
        X = np.column_stack([X, np.sin(np.outer(k + 1, np.arange(1, 31) ** 1.5)) / 8])
    others = {
        "groups": {"groups": np.array(list("abcd"))[k % 4]},
        "padded groups": {"groups": np.array(["West", "West ", "west", "East"])[k % 4]},
        "factors": {"groups": {"site": np.array(list("abcde"))[k % 5], "year": 2020 + k % 3}},
        "trials": {"trials": 4 + k % 5},
        "offset": {"offset": k % 4 / 5},
    }
    arguments = {name: value for key in by_row for name, value in others[key].items()}
    return sparse.csr_array(X) if form == "sparse" else X, arguments


def results(name, builder, idata):
    """What no random number affects, at the paper's test stage. A calibration is no promise."""
    X, by_row = inputs(name, NEW)
    new = builder.predict(idata, X, **by_row, noise="posterior").predictions
    fitted = builder.predict(idata, noise="posterior").posterior_predictive
    score = builder.loo(idata, noise="posterior")
    found = {key: new[key].values for key in ("mu", "p") if key in new}
    found["fitted"] = fitted["mu"].mean(("chain", "draw"))
    found |= {"elpd": score.elpd, "elpd_i": score.elpd_i, "rate": builder.rate}
    if selection := getattr(builder, "rate_selection", None):
        found["selection"] = selection.table["elpd"]
    return {key: np.asarray(values, float) for key, values in found.items()}


def responses(name, builder, idata, **options):
    """Draws of y, as (draws, rows, repeats); given the draw, repeats are independent."""
    X, by_row = inputs(name, NEW, REPEATS)
    y = builder.predict(idata, X, random_seed=0, **by_row, **options).predictions["y"].values
    return y.reshape(-1, len(NEW), REPEATS)


def moments(y, center):
    """Each row's mean deviation and mean absolute deviation, then their standard errors."""
    values = np.stack([y - center[:, None], abs(y - center[:, None])]).mean(axis=1)
    return values.mean(axis=-1), values.std(axis=-1) / np.sqrt(REPEATS)


def public_objects():
    """By the name that a program would use; classes that only a call returns are in brackets."""
    found = {name: getattr(bd, name) for name in bd.__all__}
    for module in ("bambi", "exceptions", "sklearn"):
        home = getattr(bd, module)
        found |= {f"{module}.{name}": getattr(home, name) for name in home.__all__}
    found["(rate_selection)"] = type(bd.GLM(NEW, [0.0, 1.0, 3.0]).rate_selection)
    with pm.Model() as model:
        pm.Normal("y", bd.Dropout("w_tilde", pm.Normal("w"), 0.3), observed=[1.0])
    return found | {"(average_masks)": type(bd.average_masks(model))}


def describe(thing, inherited=False):
    """A function's parameters, or a class's bases and members: ours, or all if `inherited`."""
    if isinstance(thing, property | cached_property) or not callable(thing):
        return {"attribute": True}
    if not inspect.isclass(thing):
        return {
            "parameters": [
                [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
                for p in inspect.signature(thing).parameters.values()
            ]
        }
    ours = [base for base in thing.__mro__ if base.__module__.startswith("bayesdrop")]
    homes = thing.__mro__ if inherited else ours
    names = {name for base in homes for name in vars(base) if not name.startswith("_")}
    if not issubclass(thing, Exception):
        names.add("__init__")
    exported = {*bd.__all__, *bd.exceptions.__all__}
    return {
        "bases": sorted(
            base.__name__
            for base in thing.__mro__[1:]
            if base.__name__ in exported or (base not in ours and not base.__name__.startswith("_"))
        ),
        "members": {
            name: describe(member)
            for name in sorted(names)
            if not inspect.ismethoddescriptor(member := getattr(thing, name))
            or isinstance(member, cached_property)
        },
    }


def _response(family, h, trials, rng):
    if family in ("bernoulli", "probit", "ordinal", "categorical"):
        labels = ["no", "yes"] if family in ("bernoulli", "probit") else ["low", "middle", "high"]
        ranks = (h + rng.logistic(size=ROWS)).argsort().argsort()
        return pd.Series(pd.Categorical.from_codes(ranks * len(labels) // ROWS, labels, True))
    return {
        "normal": lambda: 5 + h + rng.normal(size=ROWS),
        "binomial": lambda: rng.binomial(trials, special.expit(h)),
        "poisson": lambda: rng.poisson(np.exp(1 + h / 2)),
        "negative_binomial": lambda: rng.poisson(rng.gamma(3, np.exp(h / 2))),
        "gamma": lambda: rng.gamma(3, np.exp(h / 2)),
        "student_t": lambda: 5 + h + rng.standard_t(4, size=ROWS),
        "beta": lambda: rng.beta(10 * special.expit(h / 2), 10 * special.expit(-h / 2)),
        "exponential": lambda: rng.exponential(np.exp(h / 2)),
        "zero_inflated_poisson": lambda: rng.poisson(np.exp(1 + h / 2)) * (rng.random(ROWS) < 0.7),
    }[family]()


def _fit(name, rng):
    kind, _, options, _ = CASES[name]
    values = rng.normal(size=(ROWS, 2)) * (rng.random((ROWS, 2)) < 0.8)
    X, by_row = inputs(name, values)
    family = options.get("family", "normal")
    y = _response(family, values @ [1.5, -1.0], by_row.get("trials"), rng)
    builder = kind(X, y, **options, **by_row)
    how = {"method": "laplace"}
    if kind is bd.GLM and family == "normal":
        how = {}
    elif kind is bd.MLP or "groups" in by_row:
        how = {"method": "nuts", "tune": 200}
    return builder, builder.fit(16, chains=2, random_seed=rng, progressbar=False, **how)


def record(folder):
    folder.mkdir()
    for seed, name in enumerate(CASES):
        builder, idata = _fit(name, np.random.default_rng(seed))
        builder.save(folder / f"{name}.nc", idata)
        y = responses(name, builder, idata, noise="posterior")
        center = y.mean(axis=(0, 2))
        found = {key: values.tolist() for key, values in results(name, builder, idata).items()}
        y_moments = {"center": center.tolist(), "moments": np.array(moments(y, center)).tolist()}
        expected = {"results": found, "y": y_moments, "classes": builder.classes}
        (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")
    entries = (f'"{name}": {json.dumps(describe(x))}' for name, x in public_objects().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
