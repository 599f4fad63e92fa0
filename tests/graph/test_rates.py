"""A model at other rates is the model that would have been written with them."""

import numpy as np
import pymc as pm
import pytest

import bayesdrop as bd
from bayesdrop._graph.mark import nodes_of
from bayesdrop._graph.rates import Dials, rates_by_node
from tests.oracles import interpreted

rng = np.random.default_rng(0)
GROUP, X, Y = np.arange(9) // 3, rng.normal(size=(9, 3)), rng.normal(size=9)


def written(w=0.1, b=0.2, **options):
    """A rate of None leaves the node out."""
    with pm.Model(coords={"site": [7, 8, 9], "effect": ["level", "slope"]}) as model:
        weights = pm.Normal("w", shape=3)
        z = pm.Normal("z", dims=("site", "effect"))
        effects = pm.Normal("mu", dims="effect") + pm.HalfNormal("tau") * z
        effects = pm.Deterministic("b", effects, dims=("site", "effect"))
        if w is not None:
            rate = pm.Data("rate", 0.1) if isinstance(w, str) else w
            weights = bd.Dropout("thin", weights, rate, **options)
        if b is not None:
            effects = bd.Dropout("kept", effects, model[b] if b == "rate" else b)
        pm.Normal("y", X @ weights + effects[GROUP, 0] + effects[GROUP, 1] * X[:, 0], observed=Y)
    return model


def density(model):
    averaged = bd.average_masks(model)
    start = averaged.initial_point(0)
    point = {k: np.cos(np.arange(v.size) + 1).reshape(v.shape) for k, v in start.items()}
    return interpreted(averaged, averaged.logp())(point)


@pytest.mark.parametrize(
    ("own", "rates", "wanted"),
    [
        ({}, {None: 0.4}, {"w": 0.4, "b": 0.4}),
        ({}, {"thin": 0.5}, {"w": 0.5}),
        ({}, {"w": 0.0, "b": 0.6}, {"w": 0.0, "b": 0.6}),
        ({}, {"b[slope]": 0.5}, {"b": [0.2, 0.5]}),
        ({"b": None}, {"b[:, slope]": 0.5, "b[level]": 0.3}, {"b": [0.3, 0.5]}),
        ({}, {"kept[8]": 0.5, "w[2]": 0.3}, {"b": [[0.2], [0.5], [0.2]], "w": [0.1, 0.1, 0.3]}),
        ({"w": [0, 0.1, 0.2]}, {"w": 0.6}, {"w": [0, 0.3, 0.6]}),
        ({"w": "rate", "b": "rate"}, {"b": 0.5}, {"w": 0.1, "b": 0.5}),
        ({"rescale": False}, {"w": 0.5}, {"w": 0.5}),
        ({"noise": "gaussian", "center": 1.0}, {"w": 0.5}, {"w": 0.5}),
    ],
)
def test_the_copy_has_the_density_of_the_model_written_so(own, rates, wanted):
    model = written(**own)
    before = nodes_of(model)
    changed = Dials(model, rates).at(rates)
    assert density(changed) == pytest.approx(density(written(**own | wanted)), rel=1e-12)
    assert nodes_of(model) == before
    assert len(rates_by_node(changed)) == 2


def test_a_rate_for_some_columns_leaves_the_groups_free_to_change_in_number():
    changed = Dials(written(), ["b[slope]"]).at({"b[slope]": 0.5})
    assert rates_by_node(changed)["kept"].shape == (1, 2)


def test_data_that_no_longer_set_a_rate_are_gone():
    assert "rate" not in Dials(written("rate"), [None]).at({None: 0.3}).named_vars


@pytest.mark.parametrize(
    ("own", "names", "message"),
    [
        ({"w": None, "b": None}, [None], "no dropout node"),
        ({}, ["v"], "'v' is no free variable"),
        ({}, ["b[steep]"], r"labels are \[\['7', '8', '9'\], \['level', 'slope'\]\]"),
        ({}, ["b", "kept[slope]"], "the same entries"),
        ({"mask_shape": ()}, ["w[0]"], "must give a label"),
    ],
)
def test_a_name_that_means_nothing_is_refused(own, names, message):
    with pytest.raises(ValueError, match=message):
        Dials(written(**own), names)
