import pytest

from plantcompress.evaluation.robustness import compute_reduced_sample_count


@pytest.mark.parametrize(
    ("test_count", "gflops", "expected_count"),
    [(100, 0.02, 500), (100, 10, 32), (400, 10, 100), (5000, 10, 500)],
)
def test_the_sample_is_reduced_only_for_a_costly_model_on_a_small_split(test_count, gflops, expected_count):
    assert compute_reduced_sample_count(test_count, gflops) == expected_count
