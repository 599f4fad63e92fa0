"""Models that PyMC accepts, but that would not mean what their author thinks."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import bayesdrop as bd


def indexed(pick):
    with pm.Model() as model:
        h = bd.Dropout("w_tilde", pm.Normal("w"), 0.2) + pick(pm.Normal("a", shape=3))
        pm.Normal("y", h, observed=np.zeros(4))
    return model


@pytest.mark.parametrize(
    "pick",
    [
        lambda a: a[pm.Data("group", [0, 1, 2, 3])],
        lambda a: a[np.array([1, 2, 3, 3])],
        lambda a: a[pm.Data("group", [0, 1, 2, -4])],
        lambda a: pt.outer(pt.ones(9), a)[5, pm.Data("group", [0, 1, 2, 3])],
        lambda a: pt.zeros(4)[pm.Data("group", [0, 1, 4])].inc(a),
    ],
)
def test_an_index_out_of_range_is_refused(pick):
    with pytest.raises(ValueError, match=r"index past the end.*index (3|-?4) is out"):
        bd.average_masks(indexed(pick))


@pytest.mark.parametrize("hold", [np.array, lambda codes: pm.Data("group", codes)])
def test_pandas_code_for_a_missing_label_is_refused(hold):
    with pytest.raises(ValueError, match="give 'a' the index -1"):
        bd.average_masks(indexed(lambda a: a[hold([0, 1, 2, -1])]))


@pytest.mark.parametrize(
    "pick",
    [lambda a: a[-1], lambda a: a[[0, -1]].sum(), lambda a: a[-pm.Data("k", np.array(2)) :].sum()],
)
def test_counting_from_the_end_is_allowed(pick):
    assert bd.average_masks(indexed(pick)).expectations == {"y": "exact"}


def test_a_column_of_observations_is_not_broadcast_by_a_custom_density():
    with pm.Model():
        pm.CustomDist(
            "y",
            np.arange(4) * bd.Dropout("w_tilde", pm.Normal("w"), 0.2),
            dist=lambda h, size: pm.Normal.dist(h, size=size),
            logp=lambda y, h: -((y - h) ** 2),
            observed=np.ones((4, 1)),
        )
        with pytest.raises(ValueError, match=r"observations of 'y' have shape \(4, 1\)"):
            bd.average_masks()


@pytest.mark.parametrize("inner", [lambda w: w, lambda w: 2 * w])
@pytest.mark.parametrize("earlier", [{}, {"b": 0.1}])
def test_a_node_on_an_alias_thins_only_its_users(inner, earlier):
    with pm.Model() as model:
        shared = inner(pm.Normal("w"))
        pm.Normal("through", pm.Deterministic("alias", shared), observed=0.0)
        pm.Normal("direct", shared, observed=0.0)
        pm.Normal("b")
    model = bd.add_dropout(model, earlier) if earlier else model
    assert list(bd.average_masks(bd.add_dropout(model, {"alias": 0.3})).expectations) == ["through"]


def test_a_deterministic_that_renames_another_variable_keeps_both_names():
    with pm.Model() as model:
        h = pm.Deterministic("x_again", pm.Data("x", 1.0)) * pm.Normal("w")
        pm.Normal("y", pm.Deterministic("mu", pm.Deterministic("f", h)), observed=0.0)
    copy = bd.without_dropout(bd.without_dropout(bd.add_dropout(model, {"w": 0.3})))
    assert {name: var.name for name, var in copy.named_vars.items()} == {
        n: n for n in model.named_vars
    }


def test_a_deterministic_that_only_records_stands_for_what_it_records():
    with pm.Model() as model:
        w = pm.Normal("w")
        pm.Deterministic("alias", w)
        pm.Deterministic("recorded", h := 2 * w)
        pm.Normal("y", h, observed=0.0)
    assert list(bd.average_masks(bd.add_dropout(model, {"recorded": 0.3})).expectations) == ["y"]
    with pytest.raises(ValueError, match=r"Nothing uses 'alias'.*Name 'w'"):
        bd.add_dropout(model, {"alias": 0.3})
