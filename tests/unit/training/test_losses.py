from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from plantcompress.recipe.config import DistillationConfig
from plantcompress.training.loaders import Batch
from plantcompress.training.losses import ClassificationTask, DistillationTask
from plantcompress.training.teacher_outputs import TeacherTargets

CONFIG = DistillationConfig(temperature=4, soft_weight=0.3, divergence="forward", feature_weight=0, views=1)


@pytest.mark.parametrize("divergence", ["forward", "reverse"])
def test_distillation_loss_mixes_labels_and_teacher_by_soft_weight(divergence):
    torch.manual_seed(0)
    student_logits = torch.randn(4, 3)
    teacher_logits = torch.randn(4, 3)
    labels = torch.tensor([1, 2, 0])  # The first input is unlabeled.
    task = DistillationTask(nn.Identity(), label_smoothing=0, config=replace(CONFIG, divergence=divergence))

    loss = task(Batch(student_logits, labels, TeacherTargets(teacher_logits, features=teacher_logits)))

    student_probabilities = (student_logits / 4).softmax(1)
    teacher_probabilities = (teacher_logits / 4).softmax(1)
    log_ratio = (teacher_probabilities / student_probabilities).log()
    divergence_terms = {
        "forward": teacher_probabilities * log_ratio,
        "reverse": -student_probabilities * log_ratio,
    }
    label_loss = functional.cross_entropy(student_logits[1:], labels)
    teacher_loss = 4**2 * divergence_terms[divergence].sum(1).mean()
    torch.testing.assert_close(loss, 0.7 * label_loss + 0.3 * teacher_loss)


@pytest.mark.parametrize("feature_mean", [None, torch.tensor([5.0, 7.0])])
def test_feature_loss_is_the_weighted_cosine_distance(feature_mean):
    config = replace(CONFIG, soft_weight=1, feature_weight=3)
    network = nn.Sequential(nn.Identity())
    task = DistillationTask(
        network,
        label_smoothing=0,
        config=config,
        head_name="0",
        projector=nn.Identity(),
        feature_mean=feature_mean,
    )
    inputs = torch.eye(2)
    features = -inputs if feature_mean is None else feature_mean - inputs  # The cosine distance is 2.
    targets = TeacherTargets(logits=inputs, features=features)

    assert task(Batch(inputs, torch.arange(2), targets)).item() == pytest.approx(3 * 2)


def test_mixed_batch_weights_the_label_of_the_previous_image():
    logits = torch.tensor([[2.0, 0.0, 1.0], [0.5, 1.0, 0.0], [0.0, 3.0, 1.0]])
    batch = Batch(logits, torch.tensor([0, 1, 2]), mixed_fraction=torch.tensor(0.25))

    loss = ClassificationTask(nn.Identity(), label_smoothing=0)(batch)

    previous_loss = functional.cross_entropy(logits, torch.tensor([2, 0, 1]))
    torch.testing.assert_close(
        loss, 0.75 * functional.cross_entropy(logits, batch.labels) + 0.25 * previous_loss
    )


def test_auxiliary_logits_are_ignored():
    class AuxiliaryNetwork(torch.nn.Module):
        def forward(self, inputs):
            return inputs, -inputs

    batch = Batch(torch.tensor([[2.0, 0.0]]), torch.tensor([0]))
    loss = ClassificationTask(AuxiliaryNetwork(), label_smoothing=0)(batch)
    assert loss == torch.nn.functional.cross_entropy(batch.inputs, batch.labels)
