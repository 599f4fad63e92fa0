import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import model_selection as ms

from bayesdrop._tuning.folds import group_folds, pool_scores, read_folds

GROUPS, Y = np.arange(12) // 3, np.arange(12) % 2


def as_lists(folds):
    return [(sorted(train), sorted(test)) for train, test in folds]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "splitter",
    [
        ms.KFold(3),
        ms.StratifiedKFold(2),
        ms.GroupKFold(2),
        ms.TimeSeriesSplit(3),
        ms.ShuffleSplit(3, test_size=5, random_state=0),
    ],
)
def test_a_splitter_gives_its_own_folds(splitter):
    groups = GROUPS if isinstance(splitter, ms.GroupKFold) else None
    wanted = as_lists(splitter.split(Y, Y, groups))
    assert as_lists(read_folds(splitter, 12, y=Y, groups=GROUPS, must_use_groups=False)) == wanted


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        set,
        pd.Index,
        lambda rows: np.array(rows[::-1], np.uint8),
        lambda rows: np.isin(range(5), rows),
        lambda rows: pd.Series(np.isin(range(5), rows), index=[9, 8, 7, 6, 5], dtype="boolean"),
    ],
)
def test_rows_in_any_form_give_the_same_folds(form):
    wanted = [([0, 1, 4], [2, 3]), ([2], [0])]
    folds = read_folds(((form(train), form(test)) for train, test in wanted), 5)
    assert [(list(train), list(test)) for train, test in folds] == wanted
    assert as_lists(read_folds(folds, 5)) == wanted


@pytest.mark.parametrize(
    ("cv", "error", "message"),
    [
        ([([0], [1]), ([0], [5])], ValueError, "fold 1 has the test row 5, which is out of range"),
        ([([-1], [1])], ValueError, "train row -1, which is out of range"),
        ([([0, 1, 2], [2, 3])], ValueError, "overlap: 1 of them, such as row 2"),
        ([([0, 1], [])], ValueError, "no test rows"),
        ([(np.zeros(5, bool), [1])], ValueError, "no train rows"),
        ([([True, False], [1])], ValueError, "mask of 2 booleans for 5 rows"),
        ([([1, 1, 1, 0, 0], [4])], ValueError, "repeats the train row 1"),
        ([([0.5], [1])], TypeError, "integer positions"),
        (([0, 1], [2, 3]), TypeError, "vector of integer positions"),
        ([0, 0, 1, 1, 1], TypeError, "must be a pair"),
        (iter([]), ValueError, "generator is used up"),
        ("kfold", TypeError, "must be a splitter"),
        (ms.KFold, TypeError, "must be a splitter"),
        (True, TypeError, "must be a splitter"),
        (1, ValueError, "from 2 to 5 folds"),
    ],
)
def test_bad_folds_are_refused_with_their_cause(cv, error, message):
    with pytest.raises(error, match=message):
        read_folds(cv, 5)


def test_groups_that_cannot_be_split_are_refused():
    with pytest.raises(ValueError, match="at least two groups"):
        group_folds(["a", "a"])
    with pytest.raises(ValueError, match="one label for each of the 5 rows"):
        read_folds(2, 5, groups=[1, 2])


@given(st.lists(st.integers(0, 9), min_size=5).filter(lambda g: len(set(g)) > 1), st.integers(2, 5))
def test_each_group_is_held_out_whole_and_once(labels, count):
    groups = np.array(labels)
    folds = read_folds(count, len(groups), groups=groups)
    assert len(folds) == min(count, len(set(labels)))
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(groups)))
    for train, test in folds:
        assert len(train) + len(test) == len(groups)
        assert not set(groups[train]) & set(groups[test])


def test_a_row_counts_once_and_groups_are_totalled():
    folds = read_folds([([0], [1, 2]), ([0], [2, 4])], 5)
    scores = [[1.0, 2.0], [4.0, 8.0]]
    assert pool_scores(folds, scores).tolist() == [1, 3, 8]
    assert pool_scores(folds, scores, list("abbcd")).tolist() == [4, 8]
