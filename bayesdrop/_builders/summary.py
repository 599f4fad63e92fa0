"""What a GLM says of itself when it is printed."""

from html import escape

from bayesdrop._builders.data.reading import Data
from bayesdrop._families.family import Family
from bayesdrop._regression.blocks import Block, Features
from bayesdrop._workflow.rate_selection import RateSelection

_TITLE = "bayesdrop GLM"
_CHOSEN = ", chosen by cross-validation"
_MOST_NAMES = 6

type Lines = dict[str, str]


def describe(family: Family, data: Data, selections: dict[str, RateSelection]) -> Lines:
    encoding, features, response = data.encoding, data.predictor.features, data.response
    rows, width = features.design.shape
    lines = {"family": family.name, "rows": f"{rows:,}", "features": f"{width:,}"}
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
    for block in data.predictor[1 + len(data.predictor.factors) :]:
        lines[block.name] = "added to the predictor"
    selection = selections.get(features.name)
    lines["prior"] = _prior(features, family, selection is not None)
    lines |= _rate(features, selection, "")
    for factor in data.predictor.factors:
        lines[f"{factor.name} effects"] = _count(len(factor.labels), "group")
        lines |= _rate(factor, selections.get(factor.name), f"{factor.name} ")
    return lines


def as_text(lines: Lines) -> str:
    width = max(map(len, lines))
    return "\n".join([_TITLE, *(f"  {name:{width}}  {text}" for name, text in lines.items())])


def as_html(lines: Lines) -> str:
    rows = (f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in lines.items())
    return f"<table><caption>{_TITLE}</caption>{''.join(rows)}</table>"


def _prior(features: Features, family: Family, searched: bool) -> str:
    words = features.prior
    if words != "sparse" and (features.relative is not None or not features.standardised):
        words += ", in the columns' own units"
    words += f", with the scale {features.scale:.3g}{' σ' if family.conjugate else ''}"
    return words + (_CHOSEN if searched and features.standardised else "")


def _rate(block: Block, selection: RateSelection | None, prefix: str) -> Lines:
    if selection is None:
        return {f"{prefix}rate": f"{block.rate:g}"}
    verdict = _verdict(block.rate, selection)
    return {f"{prefix}rate": f"{block.rate:g}{_CHOSEN}", f"{prefix}dropout": verdict}


def _verdict(rate: float, selection: RateSelection) -> str:
    table = selection.table
    if 0 not in table.index:
        return "was not compared with rate 0, which the grid lacks"
    if len(table) == 1:
        return "was not tried: the grid holds only rate 0"
    if not rate:
        return "did not clearly help, so the search kept rate 0"
    gap, error = (float(table[name].loc[0.0]) for name in ("elpd_diff", "dse"))
    verdict = "clearly helped" if gap < -2 * error else "did not clearly help"
    return f"{verdict}: rate 0 scores {-gap:.3g} ± {error:.2g} less in held-out log density"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(names: list) -> str:
    rest = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
    return ", ".join(map(repr, names[:_MOST_NAMES])) + rest
