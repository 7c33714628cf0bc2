import numpy as np
import pytest
import torch
from torch import nn

from plantcompress.data.class_balance import compute_class_prior
from plantcompress.training.loaders import Batch
from plantcompress.training.losses import ClassificationTask

IMBALANCED_LABELS = np.repeat([0, 1, 2], [20_000, 1000, 500])


def fit_class_probabilities(inputs, balance):
    """Train a linear network to convergence. Return its softmax on `inputs`."""
    batch = Batch(inputs, torch.from_numpy(IMBALANCED_LABELS))
    class_prior = compute_class_prior(IMBALANCED_LABELS, 3, balance)
    network = nn.Linear(inputs.shape[1], 3)
    task = ClassificationTask(network, label_smoothing=0.1, class_prior=class_prior)
    optimizer = torch.optim.LBFGS(task.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = task(batch)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return network(inputs).softmax(1).detach()


def test_uninformative_input_gets_uniform_probabilities_unless_balance_is_none():
    inputs = torch.ones(len(IMBALANCED_LABELS), 1)
    assert fit_class_probabilities(inputs, "auto")[0].tolist() == pytest.approx([1 / 3] * 3, abs=0.01)
    assert fit_class_probabilities(inputs, "none")[0, 0] > 0.85


def test_label_smoothing_does_not_favor_rare_classes_on_a_common_image():
    probabilities = fit_class_probabilities(torch.eye(3)[IMBALANCED_LABELS], "auto")[0].tolist()
    assert probabilities[0] > 0.8
    assert probabilities[2] == pytest.approx(probabilities[1], abs=0.01)


def test_nearly_balanced_data_trains_as_without_balancing():
    assert compute_class_prior(np.repeat([0, 1], [60, 45]), 2, "auto") is None


def test_class_without_images_has_a_positive_prior():
    assert compute_class_prior(IMBALANCED_LABELS, 4, "auto").min() > 0


@pytest.mark.parametrize(("counts", "expected_ratio"), [([100, 5], 83.3), ([100_000, 5000], 20.1)])
def test_prior_is_discounted_only_for_a_class_of_few_images(counts, expected_ratio):
    common_prior, rare_prior = compute_class_prior(np.repeat([0, 1], counts), 2, "auto")
    assert common_prior / rare_prior == pytest.approx(expected_ratio, abs=0.05)
