"""Ctrl-C during a fit."""

import itertools

import numpy as np
import pymc as pm
import pytest

import bayesdrop as bd
from bayesdrop.exceptions import ConvergenceWarning

OPTIONS = {"draws": 50, "tune": 20, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}


def build(rate=0.3):
    with pm.Model() as model:
        pm.Normal("y", bd.Dropout("w_tilde", pm.Normal("w"), rate), observed=[0.8, 1.3])
    return model


def stopping_at(iteration):
    counter = itertools.count()

    def callback(**_):
        if next(counter) == iteration:
            raise KeyboardInterrupt

    return OPTIONS | {"method": "step", "callback": callback}


def test_during_tuning_it_is_raised_as_itself():
    with pytest.raises(KeyboardInterrupt):
        bd.sample(model=build(), **stopping_at(5))


def test_after_tuning_the_draws_so_far_come_with_a_warning():
    with pytest.warns(ConvergenceWarning, match="interrupted.*1 of 2 chains, with 11 of 50 draws"):
        idata = bd.sample(model=build(), **stopping_at(30))
    assert idata.posterior["w"].shape == (1, 11)


def test_it_ends_a_search_for_the_rate():
    with pytest.raises(KeyboardInterrupt):
        bd.select_rate(build, [0.3, 0.5], progressbar=False, **stopping_at(30))


@pytest.mark.compiled(always=True)
def test_nutpies_padding_is_cut_off(monkeypatch):
    idata = bd.sample(model=build(), **OPTIONS | {"chains": 3})
    draws = idata.posterior["w"].values
    draws[0, 30:] = draws[1, :] = draws[2, 40:] = np.nan
    expected = draws[[0, 2], :30].copy()
    monkeypatch.setattr(pm, "sample", lambda **_: idata)
    with pytest.warns(ConvergenceWarning, match="2 of 3 chains, with 30 of 50"):
        result = bd.sample(model=build(), **OPTIONS | {"chains": 3})
    np.testing.assert_array_equal(result.posterior["w"], expected)
    assert result.sample_stats["diverging"].shape == (2, 30)


@pytest.mark.parametrize(
    ("cause", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (TypeError(), SystemError)]
)
def test_numbas_wrapping_is_removed(monkeypatch, cause, raised):
    def approximate(*_):
        raise SystemError("returned a result with an exception set") from cause

    monkeypatch.setattr("bayesdrop._inference.sample.approximate", approximate)
    with pytest.raises(raised):
        bd.sample(model=build(), method="laplace")


@pytest.mark.parametrize("options", [{}, {"quiet": True}, {"progressbar": False}])
@pytest.mark.compiled(always=True)
def test_long_waits_say_what_they_are_for_unless_silenced(options, capsys, monkeypatch):
    monkeypatch.setattr("bayesdrop._numerics.waiting._QUIET_SECONDS", 1e-3)
    bd.sample(10, model=build(), method="laplace", **options)
    said = set(capsys.readouterr().err.splitlines())
    assert not said if options else {"Compiling the model...", "Fitting by laplace..."} <= said
