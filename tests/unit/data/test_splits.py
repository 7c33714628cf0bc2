"""Properties of the hash-based split assignment."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plantcompress.data.samples import Sample
from plantcompress.data.splits import TEST, TRAIN, VAL, assign_splits

deterministic_settings = settings(max_examples=25, deadline=None, derandomize=True, database=None)
sample_strategy = st.builds(
    Sample,
    path=st.integers(0, 60).map(str),
    label=st.sampled_from("ab"),
    split=st.none(),
    group=st.none() | st.sampled_from("pqrstu"),
)


def compute_split_ids(samples, seed=0):
    """Assign splits, using each sample's path as its content digest."""
    digests = np.array([sample.path for sample in samples], "S32")
    return assign_splits(samples, digests, near_duplicate_pairs=np.empty((0, 2), int), seed=seed)


@deterministic_settings
@given(seed=st.integers(0, 2**32 - 1), added_count=st.integers(1, 200))
def test_adding_samples_keeps_existing_assignments(seed, added_count):
    initial_count = 600
    samples = []
    for index in range(initial_count + added_count):
        group = f"leaf {index // 9}" if index % 2 else None
        samples.append(Sample(str(index), label="abc"[index % 3], group=group))
    expected = compute_split_ids(samples[:initial_count], seed)
    assert np.array_equal(compute_split_ids(samples, seed)[:initial_count], expected)


@deterministic_settings
@given(samples=st.lists(sample_strategy, min_size=1))
def test_groups_and_exact_duplicates_share_a_split(samples):
    split_by_key = {}
    for sample, split_id in zip(samples, compute_split_ids(samples), strict=True):
        assert split_by_key.setdefault(sample.path, split_id) == split_id
        if sample.group:
            assert split_by_key.setdefault(sample.group, split_id) == split_id


def test_split_fractions_are_70_10_20():
    samples = [Sample(str(index), label="ab"[index % 2]) for index in range(5000)]
    fractions = np.bincount(compute_split_ids(samples)) / len(samples)
    assert fractions == pytest.approx([0.7, 0.1, 0.2], abs=0.02)


def test_seed_changes_the_assignment():
    samples = [Sample(str(index), label="a") for index in range(100)]
    assert not np.array_equal(compute_split_ids(samples, seed=0), compute_split_ids(samples, seed=1))


def test_class_with_three_samples_fills_every_split():
    samples = [Sample(path, label="a") for path in ("0", "2", "4")]
    assert sorted(compute_split_ids(samples)) == [TRAIN, VAL, TEST]
