"""`bd.select_rate`: choosing the rate of any model, by leave-one-out or by refitting folds."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import pymc as pm
from xarray import DataTree

from bayesdrop._graph.rates import Dials, rates_by_node
from bayesdrop._kernel.laws import read_rates
from bayesdrop._regression.model.setting import Setting
from bayesdrop._routes.model.draws import generative_model
from bayesdrop._stage.staged import check_noise
from bayesdrop._tuning.rate_selection import RateSelection, column_of, tabulate
from bayesdrop._tuning.rule import read_caution
from bayesdrop._tuning.search import RATES, Grids
from bayesdrop._workflow.model_scorer import Build, Scoring, search_models, with_one_seed
from bayesdrop._workflow.sample import sample


class Choice(RateSelection):
    """A selection with its winner, whose draws are made on first use unless the search did."""

    rates: dict[str, Any]
    model: Any
    _fit: Callable[[], DataTree]

    @cached_property
    def idata(self) -> DataTree:
        return self._fit()


def select_rate(
    build: pm.Model | Callable[..., Any],
    rates: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
    *,
    cv: Any = None,
    groups: Any = None,
    var_name: str | None = None,
    noise: str = "loo",
    caution: float = 1.0,
    n_jobs: int | None = None,
    **sample_kwargs: Any,
) -> Choice:
    """Fit a model at each rate, and compare how well the fits predict rows that they did not see.

    By default each rate is fitted once and scored by `loo`, which asks about one more row from the
    groups and times that were seen. If that is unreliable for over one row in twenty, every rate
    is refitted to five folds instead. Use `cv` to ask about new groups, or about the future. The
    lowest rate wins, of those that score within `caution` standard errors of the best.

    Parameters
    ----------
    build : pm.Model or callable
        A model, which is not changed; or a function that takes a rate and returns a model, or a
        builder such as `MLP`. With a dict of grids, a function gets their names as keywords.
    rates : sequence of float, or dict of them, optional
        One grid for all the nodes, by default ten rates from 0 to 0.9; or a grid for
        each name, which are searched in turn. A name is that of a node or of the variable that it
        thins, and a variable with no node gets one, as in `add_dropout`. ``"b[slope]"`` or
        ``"b[:, 1]"`` names some entries alone. Other nodes and entries keep their rates. Where the
        entries of one name differ in rate, the grid sets the highest and the rest keep in
        proportion, so one at 0 stays there.
    cv : splitter, iterable or int, optional
        A scikit-learn splitter, an iterable of (train rows, test rows), or a number of folds. Rows
        are positions along the observed variable's first axis, or boolean masks. Each rate is then
        refitted to each fold, by giving the other rows no weight. The effects of a group that is
        held out whole follow their prior, so that group is predicted as a new one.
    groups : array_like or str, optional
        A label for each row, or the name of the `pm.Data` that holds them. The splitter must use
        them, and a number of folds holds out whole groups. The standard errors count groups.
    var_name : str, optional
        The observed variable to score, needed if there are several. With `cv`, the others stay
        whole in every fit.
    noise : {"loo", "posterior"}
        Which predictions to score, as in `predict`.
    caution : float
        In standard errors of the difference between two rates' scores. At 0 the best score wins,
        if it beats rate 0's by 1.5 in total log density.
    n_jobs : int, optional
        How many rates joblib fits at once. Pass ``cores=1`` too, if each fit runs chains.
    **sample_kwargs
        Passed to `sample`, or to a builder's ``fit``. Every rate gets the same seed.

    Returns
    -------
    RateSelection
        With ``.rate``, ``.table`` and ``.plot()``, and the winner's ``.rates``, ``.model`` and
        ``.idata``. In the table, ``mcse`` is each score's Monte Carlo error, which ``dse``
        includes. ``unreliable`` counts the rows whose Pareto k is too high, and ``unconverged`` the
        fits that warned of their convergence. ``refitted`` is 1 for folds, and 0 for `loo`.

    Raises
    ------
    TypeError
        If `build` is neither a model nor a function, or returns neither a model nor a builder.
    ValueError
        If `rates` is empty or has a value outside [0, 1), if it names nothing in the model, or if
        a fold is empty, has a row out of range, or trains on a row that it tests.
    UnsupportedModelError
        If the likelihood has one density for all its values, as `pm.AR` has; or if `cv` is given
        and a row's density depends on other rows.

    See Also
    --------
    loo : The score of one fit.
    plot_trade : What each rate gains on new groups, and costs on seen ones.
    GLM : A regression that chooses its own rate, much faster.

    Notes
    -----
    With `cv`, only the scored variable's rows are held out. Other observed variables and Potentials
    stay whole in every fit. So does the prior of the group effects: in a centred model, a node
    above them is averaged in the prior of every group, held out or not.

    A held-out group's rows may count as ``unreliable`` if the group lies far from the others and
    the noise is small. ``mcse`` says whether that matters.

    On folds, a builder is scored through its ``.model``, with no correction for new groups. To
    choose a `GLM`'s rate for those, use its own ``group_rate="cv"`` with ``cv="groups"``.

    Examples
    --------
    >>> import bayesdrop as bd, pymc as pm
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", pm.Normal("w", 0, 5), observed=[2.8, 3.3, 2.2, 3.1] * 5)
    >>> options = {"method": "laplace", "chains": 2, "random_seed": 1, "progressbar": False}
    >>> choice = bd.select_rate(model, {"w": [0, 0.5]}, **options)
    >>> choice.rates, choice.idata.posterior["w"].shape
    ({'w': 0.0}, (2, 1000))
    """
    grids, options = read_grids(RATES if rates is None else rates), with_one_seed(sample_kwargs)
    at, others = as_function(build, grids)
    caution = read_caution(caution, 1.0)
    how = Scoring(var_name, cv, groups, check_noise(noise), n_jobs, options, caution)
    choice, best = select(at, grids, how)
    choice.model = model = at(best)
    choice.rates = {name: best.rate_of(name) for name in grids if name is not None} | others
    if isinstance(model, pm.Model):
        choice.rates = choice.rates if None not in grids else rates_by_node(generative_model(model))
        choice._fit = partial(sample, model=model, **options)
    else:
        choice.rates = choice.rates or {"rate": best.rate}
        choice._fit = partial(model.fit, **options)
    if len(grids) > 1:
        choice.rate = {name: best.rate_of(name) for name in grids}
    return choice


def read_grids(rates: Any) -> Grids:
    """By name, or under None one for all the nodes."""
    if not isinstance(rates, Mapping):
        return {None: read_rates(rates)}
    if not rates or not all(isinstance(name, str) for name in rates):
        raise ValueError(
            f"`rates` must map names to grids, as in {{'w': [0, 0.1]}}; got {rates!r}."
        )
    return {name: read_rates(grid, f"rates[{name!r}]") for name, grid in rates.items()}


def as_function(build: Any, grids: Grids) -> tuple[Build, dict[str, Any]]:
    """The model at each setting, and the rates of any nodes that the grids leave alone."""
    if isinstance(build, pm.Model):
        dials = Dials(generative_model(build), grids)
        return lambda at: dials.at({name: at.rate_of(name) for name in grids}), dials.untouched()
    if not callable(build):
        raise TypeError(
            "`build` must be a pm.Model, or a function that takes a rate and returns a model; got "
            f"{type(build).__name__}. A `GLM` chooses its own rates, and `bd.bambi.select_rate` "
            "takes a Bambi model."
        )
    if None in grids:
        return lambda at: build(at.rate), {}
    try:
        inspect.signature(build).bind(**dict.fromkeys(map(str, grids)))
    except TypeError as error:
        raise TypeError(
            f"With a dict of grids, `build` must be a model, or a function with the keywords "
            f"{list(grids)}: {error}."
        ) from None
    return lambda at: build(**{str(name): at.rate_of(name) for name in grids}), {}


def select(build: Build, grids: Grids, how: Scoring) -> tuple[Choice, Setting]:
    """Each block's table also says at which rates of the others it was scored."""
    best, paths, idata = search_models(build, grids, how)
    searches = {}
    for block, path in paths.items():
        table = tabulate(block, path).rename_axis(column_of(block))
        for other in (other for other in paths if other != block):
            table[column_of(other)] = [scored.setting.rate_of(other) for scored in path]
        searches[block] = RateSelection(table, best.setting.rate_of(block))
    choice = Choice.of(searches)
    if idata is not None:
        choice.idata = idata
    return choice, best.setting
