import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from service.training.splits import group_duplicates, make_split, oversample_rows


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1, max_size=80))
def test_folds_keep_duplicates_together_and_leave_every_class_in_training(items):
    keys, targets = np.array(items).T
    groups = group_duplicates(keys)
    split = make_split(targets, groups, np.random.default_rng(0))
    held_out = [row for fold in split.folds for row in fold]
    assert len(held_out) == len(set(held_out))
    for fold in split.folds:
        training = np.setdiff1d(split.training, fold)
        assert len(fold)
        assert not set(keys[fold]) & set(keys[training])
        assert set(targets[groups]) == set(targets[groups][training])


def test_a_large_set_holds_out_a_tenth_of_each_class(rng):
    targets = np.repeat([0, 1, 2], [4000, 30, 1])
    split = make_split(targets, np.arange(len(targets)), rng)
    assert (np.bincount(targets[split.validation]).tolist(), split.folds) == ([400, 3], ())
    assert sorted([*split.training, *split.validation]) == list(range(4031))


def test_only_rare_classes_are_oversampled():
    targets = np.repeat([0, 1, 2], [100, 60, 5])
    assert np.bincount(targets[oversample_rows(np.arange(165), targets)]).tolist() == [100, 60, 100]
