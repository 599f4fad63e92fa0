"""Reading ``cv=``: the rows that each fold of a cross-validation trains on and is tested on."""

import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Fold(NamedTuple):
    """Two sorted arrays of row positions, neither empty, with no row in common."""

    train: NDArray[np.intp]
    test: NDArray[np.intp]


def is_count(cv: Any, n_rows: int) -> bool:
    """Whether `cv` is a number of folds."""
    if not isinstance(cv, Integral) or isinstance(cv, bool):
        return False
    if not 2 <= int(cv) <= n_rows:
        raise ValueError(f"`cv` must be from 2 to {n_rows} folds, one for each row; got {cv}.")
    return True


def read_folds(
    cv: Any, n_rows: int, *, y: Any = None, groups: Any = None, must_use_groups: bool = True
) -> list[Fold]:
    """The folds of a splitter, of an iterable of (train, test) rows, or of a number of folds.

    A splitter is shown `y` and `groups`, and a placeholder for the features. A number gives that
    many folds of whole groups, or without `groups` of rows, each fold with its share of every
    value of `y`. A generator can be read only once, so keep the result, which is a valid `cv`.
    """
    if groups is not None and np.shape(groups) != (n_rows,):
        raise ValueError(
            f"`groups` must have one label for each of the {n_rows} rows; got shape "
            f"{np.shape(groups)}."
        )
    if is_count(cv, n_rows):
        if groups is not None:
            return group_folds(groups, int(cv))
        return group_folds(np.arange(n_rows), int(cv), y if np.ndim(y) == 1 else None)
    if isinstance(cv, str | bytes | type) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise TypeError(
            "`cv` must be a splitter such as `KFold(5)`, an iterable of (train rows, test rows), "
            f"or a number of folds; got {cv!r}."
        )
    if hasattr(cv, "split"):
        cv = _split(cv, n_rows, y, groups, must_use_groups)
    folds = [_fold(pair, n_rows, f"`cv`: fold {k}") for k, pair in enumerate(cv)]
    if not folds:
        raise ValueError(
            "`cv` has no folds. A generator is used up once it has been read, so pass `list(...)` "
            "of it, or the splitter itself."
        )
    return folds


def group_folds(groups: ArrayLike, n_folds: int = 5, strata: Any = None) -> list[Fold]:
    """Folds that hold out whole groups: `n_folds` of them, or one for each group if that is fewer.

    The folds are always the same for the same groups, and have about equally many rows. Given
    `strata`, one for each group, they have about equally many groups of each instead.
    """
    _, codes, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError(
            "Holding out whole groups needs at least two groups, and all rows are in one."
        )
    # Shuffled first, since neighbouring labels are often alike, and then dealt out by size.
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    by_size = shuffled[np.argsort((-sizes if strata is None else strata)[shuffled], kind="stable")]
    fold_of_row = (np.argsort(by_size) % n_folds)[codes]
    return [
        Fold(np.flatnonzero(fold_of_row != k), np.flatnonzero(fold_of_row == k))
        for k in range(min(n_folds, len(sizes)))
    ]


def pool_scores(folds: Sequence[Fold], scores: Sequence[ArrayLike], groups: Any = None) -> NDArray:
    """One score for each row that was tested, from one array for each fold's test rows.

    A row that several folds test gets its mean, so that it counts once. With `groups` the result
    has one total for each group that was tested, so that a standard error counts groups, not rows.
    """
    rows = np.concatenate([fold.test for fold in folds])
    tested, places, counts = np.unique(rows, return_inverse=True, return_counts=True)
    by_row = np.bincount(places, np.concatenate([np.ravel(s) for s in scores])) / counts
    if groups is None:
        return by_row
    return np.bincount(np.unique(np.asarray(groups)[tested], return_inverse=True)[1], by_row)


def standard_error(scores: NDArray, counts: NDArray | None = None) -> NDArray:
    """Of the sum along the last axis, where each score adds up `counts` equal rows."""
    counts = np.ones(scores.shape[-1]) if counts is None else counts
    mean = scores.sum(axis=-1, keepdims=True) / counts.sum()
    return np.sqrt(np.sum((scores - counts * mean) ** 2 / counts, axis=-1))


def _split(splitter: Any, n_rows: int, y: Any, groups: Any, must_use_groups: bool) -> list[Any]:
    name = type(splitter).__name__
    with warnings.catch_warnings():
        # A model's own groups are only offered. Those that were passed for the splitter are meant.
        action: Any = "error" if must_use_groups else "ignore"
        warnings.filterwarnings(action, "The groups parameter is ignored")
        try:
            return list(splitter.split(np.zeros((n_rows, 1)), y, groups))
        except (UserWarning, ValueError) as error:
            if "groups parameter is ignored" in str(error):
                raise ValueError(
                    f"cv={name} ignores `groups`, so a group's rows would be on both sides of a "
                    "fold. Use GroupKFold or a number of folds, or leave `groups` out."
                ) from None
            if "'groups' parameter should not be None" in str(error):
                raise ValueError(
                    f"cv={name} needs `groups` of exactly one factor. Pass those; or with several "
                    "factors, give the name of the one to hold out as `cv`."
                ) from None
            raise


def _fold(pair: Any, n_rows: int, where: str) -> Fold:
    try:
        train, test = pair
    except (TypeError, ValueError):
        raise TypeError(f"{where} must be a pair of (train rows, test rows).") from None
    fold = Fold(_rows(train, n_rows, where, "train"), _rows(test, n_rows, where, "test"))
    if (shared := np.intersect1d(fold.train, fold.test, assume_unique=True)).size:
        raise ValueError(
            f"{where} has train and test rows that overlap: {shared.size} of them, such as row "
            f"{shared[0]}, are in both. A row that was fitted cannot be scored as held out."
        )
    return fold


def _rows(given: Any, n_rows: int, where: str, role: str) -> NDArray[np.intp]:
    if isinstance(given, Iterable) and not hasattr(given, "__array__"):
        given = list(given)
    rows = np.asarray(given)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise TypeError(
            f"{where} must give its {role} rows as a vector of integer positions or of booleans; "
            f"got {rows.dtype} of shape {rows.shape}."
        )
    if rows.dtype.kind == "b":
        if len(rows) != n_rows:
            raise ValueError(
                f"{where} has a {role} mask of {len(rows)} booleans for {n_rows} rows."
            )
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise ValueError(f"{where} is empty: it has no {role} rows.")
    if (outside := rows[(rows < 0) | (rows >= n_rows)]).size:
        raise ValueError(
            f"{where} has the {role} row {outside[0]}, which is out of range. Rows are positions "
            f"from 0 to {n_rows - 1}, not the labels of a frame's index."
        )
    unique, counts = np.unique(rows, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"{where} repeats the {role} row {unique[counts.argmax()]}. List each row once, or "
            "give a mask of booleans rather than of zeros and ones."
        )
    return unique.astype(np.intp)
