"""Bambi's smooth families and links are exact, with no code of their own."""

import bambi as bmb
import numpy as np
import pandas as pd
import pytest

import bayesdrop as bd
import bayesdrop.bambi
from tests.bambi_oracle import bambis_enumerated
from tests.oracles import interpreted

pytestmark = pytest.mark.filterwarnings(
    "ignore:For backward compatibility, 'str' dtypes::bambi",
    "ignore:The intercept is omitted in ordinal families",
)

rng = np.random.default_rng(0)
N, TERMS = 20, list("abcdefg")
FRAME = pd.DataFrame(rng.normal(size=(N, len(TERMS))), columns=TERMS).assign(
    y=rng.gamma(2, size=N),
    share=rng.beta(2, 3, N),
    count=rng.poisson(1.5, N),
    hit=rng.integers(2, size=N),
    tries=9,
    grade=pd.Categorical(rng.integers(3, size=N), ordered=True),
    status=rng.choice(["none", "right", "left"], N),
)
FRAME["spend"] = FRAME["y"] * FRAME["hit"]


@pytest.mark.parametrize(
    ("response", "family", "link", "second"),
    [
        ("y", "t", None, None),
        ("hit", "bernoulli", "probit", None),
        ("hit", "bernoulli", "cloglog", None),
        ("share", "beta", None, None),
        ("p(count, tries)", "beta_binomial", None, None),
        ("censored(y, status)", "weibull", None, None),
        ("censored(y, status)", "gaussian", None, None),
        ("y", "wald", "log", None),
        ("share", "vonmises", None, None),
        ("count", "hurdle_poisson", None, None),
        ("spend", "hurdle_lognormal", None, None),
        ("count", "zero_inflated_negativebinomial", None, None),
        ("grade", "cumulative", "probit", None),
        ("grade", "sratio", None, None),
        ("y", "gaussian", None, "sigma"),
        ("count", "zero_inflated_poisson", None, "psi"),
        ("count", "negativebinomial", None, "alpha"),
    ],
)
def test_it_equals_bambis_own_density_enumerated(response, family, link, second):
    first = TERMS[:4] if second else TERMS
    others = [f"{second} ~ {' + '.join(TERMS[4:])}"] if second else []
    names = [term if term in first else f"{second}_{term}" for term in TERMS]
    formula = bmb.Formula(f"{response} ~ {' + '.join(first)}", *others)
    spec = bmb.Model(formula, FRAME, family=family, link=link, auto_scale=response == "grade")
    nodes = bd.bambi._nodes(spec, dict.fromkeys(names, 0.3), 0.0)
    model = bd.average_masks(bd.bambi._build(spec, nodes).model, expectation="exact")
    spec.build()
    plain, own = spec.backend.model, np.random.default_rng(1)
    point = {k: v + 0.1 * own.normal(size=v.shape) for k, v in plain.initial_point().items()}
    wanted = bambis_enumerated(spec, names, point)
    assert interpreted(model, model.observedlogp)(point) == pytest.approx(wanted, abs=1e-6 * N)
