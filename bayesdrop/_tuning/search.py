"""The one search: which settings to score, for any scorer. It keeps no state.

A *path* holds every rate of one block's grid, each at its best width of the prior.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.rule import DEPARTURE, Scored, cautious, is_within, leader, shortfall, winner

RATES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9)
_MOST_HALVINGS = 10
_HOPELESS = 4.0  # standard errors; a setting that trails by more is not tuned further

# Scores a setting, and may start from the fits of one nearby.
type Scorer = Callable[[Setting, Scored | None], Scored]
# The rates to try, for each factor by its name, and under None for the features.
type Grids = Mapping[str | None, Sequence[float]]
type Paths = dict[str | None, list[Scored]]
type Cautions = Mapping[str | None, float]  # by block; that of the features is also the prior's


class Rival(NamedTuple):
    """Another kind of prior."""

    setting: Callable[[Setting], Setting]  # from the tuned start
    further_cost: float = 0.0  # in nats, beyond its hyperprior's


def search(
    score: Scorer,
    start: Setting,
    grids: Grids,
    cautions: Cautions,
    tunes_width: bool = False,
    rivals: Sequence[Rival] = (),
) -> tuple[Scored, Paths]:
    """The rule's choice, and the paths that lead to it.

    Each of `rivals` gets paths of its own if it wins at the lowest rates.
    """
    for block, rates in grids.items():
        start = start.with_rate(block, rates[0])
    tune = partial(_tune, score) if tunes_width else lambda scored: scored
    first = tune(score(start, None))
    starts = [first]
    for rival in rivals:
        trial = score(rival.setting(first.setting), first)
        if not _is_hopeless(trial, first):
            trial = tune(trial)
            if trial.value - rival.further_cost > first.value:
                starts.append(trial)

    def path(start: Scored, block: str | None) -> list[Scored]:
        return _path(score, start, block, grids[block], tunes_width and block is None)

    walks = [_walk(path, each, grids, cautions) for each in starts]
    by_best = {winner(paths.get(None, [chosen])): (chosen, paths) for chosen, paths in walks}
    chosen, paths = by_best[winner(by_best)]
    if tunes_width and cautions[None]:
        top = leader(paths.get(None, [chosen]))
        chosen = _plainest(score, chosen, starts, top, cautions[None])
    return chosen, paths


def search_by_paths(
    score_all: Callable[[list[Setting]], list[Scored]], grids: Grids, caution: float
) -> tuple[Scored, Paths]:
    """As `search` under one prior, for a scorer that takes a whole path at once and remembers."""

    def path(start: Setting, block: str | None) -> list[Scored]:
        return score_all([start.with_rate(block, rate) for rate in grids[block]])

    start = Setting()
    for block, rates in grids.items():
        start = start.with_rate(block, rates[0])
    first = path(start, max(grids, key=lambda block: len(grids[block]) > 1))[0]
    cautions = dict.fromkeys(grids, caution)
    return _walk(lambda best, block: path(best.setting, block), first, grids, cautions)


def _walk(
    path: Callable[[Scored, str | None], list[Scored]],
    chosen: Scored,
    grids: Grids,
    cautions: Cautions,
) -> tuple[Scored, Paths]:
    """Blocks are searched in turn, and each once more if another's choice has changed since."""
    paths, stale = {}, set(grids)
    for block in (block for block in [*grids] * 2 if block in stale):
        paths[block] = path(chosen, block)
        last, chosen = chosen, cautious(paths[block], block, cautions[block])
        stale = (stale if chosen.setting == last.setting else set(grids)) - {block}
    return chosen, paths


def _plainest(
    score: Scorer, chosen: Scored, starts: Sequence[Scored], top: Scored, caution: float
) -> Scored:
    """The setting nearest to the plain model that is within `caution` standard errors of `top`.

    Each of the `starts` is a kind of prior at the lowest rate, and the first is the plain kind.
    """
    for near in [*starts, chosen]:
        tuned = replace(near.setting, group_rates=chosen.setting.group_rates)
        for width in _widths_towards(tuned):
            setting = replace(tuned, width=width)
            scored = near if setting == near.setting else score(setting, near)
            if is_within(scored, top, caution) and not scored.is_overconfident():
                return scored
    scored = chosen
    for _ in range(_MOST_HALVINGS):
        if not scored.is_overconfident():
            return scored
        scored = score(replace(scored.setting, width=scored.setting.width / 2), scored)
    return chosen  # The cause is not the features' prior.


def _widths_towards(tuned: Setting) -> list[float]:
    """From the default width to the tuned one, by factors of about 2."""
    if tuned.prior == "sparse":  # A wider one is no plainer, and only fits the noise.
        return [tuned.width]
    steps = int(np.ceil(abs(np.log2(tuned.width))))
    return (tuned.width ** np.linspace(0, 1, steps + 1)).tolist()


def _path(
    score: Scorer, start: Scored, block: str | None, rates: Sequence[float], tunes_width: bool
) -> list[Scored]:
    path: list[Scored] = []
    for rate in rates:
        near = path[-1] if path else start
        is_known = start.setting.rate_of(block) == rate
        scored = start if is_known else score(near.setting.with_rate(block, rate), near)
        # More dropout wants a wider prior, so one that was narrowed is eased towards the default.
        is_narrowed = tunes_width and not is_known and scored.setting.width < 1
        if is_narrowed and not _is_hopeless(near, winner([near, *path])):
            wider = replace(scored.setting, width=min(2 * scored.setting.width, 1.0))
            scored = winner([scored, score(wider, scored)])
        path.append(scored)
    if tunes_width and (best := winner(path)) is not start:
        path[path.index(best)] = _climb(score, best, ["width"], 1)
    return path


def _is_hopeless(scored: Scored, best: Scored) -> bool:
    return shortfall(scored, best) > DEPARTURE and not is_within(scored, best, _HOPELESS)


def _tune(score: Scorer, start: Scored) -> Scored:
    if start.setting.prior == "sparse":
        start = _climb(score, start, ["width", "sparse_width"], 1)
        return _climb(score, start, ["width"], 1)
    return _climb(score, start, ["width"], 2)


def _climb(score: Scorer, start: Scored, names: list[str], step: float) -> Scored:
    """Scale these widths by steps of so many doublings while that pays, and then by a parabola."""
    tried = {0.0: start}

    def value(doublings: float) -> float:
        if doublings not in tried:
            widths = {name: getattr(start.setting, name) * 2.0**doublings for name in names}
            near = tried[min(tried, key=lambda other: abs(other - doublings))]
            tried[doublings] = score(replace(start.setting, **widths), near)
        return tried[doublings].value

    top = 0.0
    for side in (step, -step):
        while value(top + side) > value(top):
            top += side
    below, here, above = (value(top + side) for side in (-step, 0.0, step))
    if 0 < (bend := 2 * here - below - above) < np.inf:
        value(top + round(step * (above - below) / bend) / 2)
    return winner(tried.values())
