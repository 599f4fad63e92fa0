"""What a GLM says of itself when it is printed."""

from html import escape
from typing import Any

from bayesdrop._builders.data.reading import Data
from bayesdrop._regression.model.problem import Problem
from bayesdrop._regression.model.setting import Setting
from bayesdrop._tuning.rate_selection import RateSelection
from bayesdrop._tuning.rule import CLEARLY

_TITLE = "bayesdrop GLM"
_CHOSEN = ", chosen by cross-validation"
_MOST_NAMES = 6

type Lines = dict[str, str]


def describe(
    problem: Problem, data: Data, setting: Setting, selections: dict[Any, RateSelection]
) -> Lines:
    encoding, features, response = data.encoding, data.predictor.features, data.response
    rows, width = features.design.shape
    lines = {"family": problem.family.name, "rows": f"{rows:,}", "features": f"{width:,}"}
    if response.classes:
        lines["family"] += f", with the classes {_listed(response.classes)}"
    if response.is_weighted:
        lines["rows"] += f", of total weight {response.weights.sum():,.10g}"
    if data.kept is not None:
        lines["rows"] += f"; {len(data.kept) - rows:,} more of weight 0 were removed"
    if width != len(encoding.columns):
        lines["features"] += f", from {_count(len(encoding.columns), 'column')}"
    if encoding.missing == "center":
        lines["missing values"] = "take their column's centre"
    if features.never_drop:
        entries = dict.fromkeys(encoding.entries[list(features.never_drop)])
        lines["never dropped"] = _listed([encoding.columns[entry] for entry in entries])
    if data.predictor.offset is not None:
        lines["offset"] = "added to the predictor"
    is_tuned = None in selections and not setting.prior_scale
    lines["prior"] = _prior(problem, setting) + _CHOSEN * is_tuned
    lines |= _rate(setting.rate, selections.get(None), "")
    for factor in data.predictor.factors:
        lines[f"{factor.name} effects"] = _count(len(factor.labels), "group")
        lines |= _rate(setting.rate_of(factor.name), selections.get(factor.name), f"{factor.name} ")
    shares = problem.between_groups(setting.spared_factors)
    if spared := [name for name, share in zip(features.labels, shares, strict=True) if share > 0.5]:
        lines["left untuned"] = f"{_listed(spared)}, which vary mostly between groups"
    if setting.rate or setting.prior == "sparse" or setting.own_units or setting.width < 1:
        lines["to report"] = "call .effects(), since this setting shrinks the coefficients"
    if selections:
        lines["to repeat"] = (
            "pass this model's .setting as setting=; the rate alone omits the prior"
        )
    return lines


def as_text(lines: Lines) -> str:
    width = max(map(len, lines))
    return "\n".join([_TITLE, *(f"  {name:{width}}  {text}" for name, text in lines.items())])


def as_html(lines: Lines) -> str:
    rows = (f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in lines.items())
    return f"<table><caption>{_TITLE}</caption>{''.join(rows)}</table>"


def _prior(problem: Problem, setting: Setting) -> str:
    words, scale = setting.prior, setting.width * (setting.prior_scale or problem.scale)
    words += ", in the columns' own units" * bool(setting.own_units or setting.prior_scale)
    words += f", with the scale {scale:.3g}{' σ' * problem.family.conjugate}"
    if setting.width == 1:
        return words
    factor, how = max((setting.width, "wider"), (1 / setting.width, "narrower"))
    return f"{words} ({float(f'{factor:.2g}'):,g} times {how} than the default)"


def _rate(rate: float, selection: RateSelection | None, prefix: str) -> Lines:
    if selection is None:
        return {f"{prefix}rate": f"{rate:g}"}
    return {f"{prefix}rate": f"{rate:g}{_CHOSEN}", f"{prefix}dropout": _verdict(rate, selection)}


def _verdict(rate: float, selection: RateSelection) -> str:
    table = selection.table
    if 0 not in table.index:
        return "was not compared with rate 0, which the grid lacks"
    if len(table) == 1:
        return "was not tried: the grid holds only rate 0"
    if not rate:
        return "did not clearly help, so the search kept rate 0"
    gap, error = (float(table[name].loc[0.0]) for name in ("elpd_diff", "dse"))
    verdict = "clearly helped" if gap < -CLEARLY * error else "did not clearly help"
    return f"{verdict}: rate 0 scores {-gap:.3g} ± {error:.2g} less in held-out log density"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(names: list) -> str:
    rest = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
    return ", ".join(map(repr, names[:_MOST_NAMES])) + rest
