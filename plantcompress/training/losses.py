"""Training tasks: modules that pair a network with its loss."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from plantcompress.models.feature_map import pool_features
from plantcompress.models.head import capture_input
from plantcompress.recipe.config import DistillationConfig, TrainingConfig
from plantcompress.training.loaders import Batch


class TrainingTask(nn.Module):
    """Maps a batch to a scalar loss. All of its parameters are trained; only `network` is the result."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Any) -> Tensor:
        """Return the loss of a batch of the type that the job's loader produces."""
        raise NotImplementedError


class ClassificationTask(TrainingTask):
    """Cross-entropy with label smoothing.

    With `class_prior`, a probability for each class, its logarithm is added to the logits (logit adjustment),
    so the network itself learns no preference for the frequent classes.
    """

    class_prior: Tensor | None

    def __init__(
        self, network: nn.Module, label_smoothing: float, class_prior: NDArray[np.float64] | None = None
    ) -> None:
        super().__init__(network)
        self.label_smoothing = label_smoothing
        self.register_buffer(
            "class_prior", None if class_prior is None else torch.from_numpy(class_prior).float()
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_label_loss(self.compute_logits(batch.inputs), batch)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return the main logits in float32. In train mode, some networks also return auxiliary ones."""
        outputs = self.network(inputs)
        logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
        return logits.float()

    def compute_label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the loss of the last `len(batch.labels)` rows of `logits` [batch, class count]."""
        logits = logits[-len(batch.labels) :]
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1)
        if batch.mixed_fraction is not None:
            targets = targets.lerp(targets.roll(1, dims=0), batch.mixed_fraction)
        if self.class_prior is None:
            return functional.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)
        # Smoothing towards a uniform target would, without the prior, favor rare classes on any image.
        targets = targets.lerp(self.class_prior, self.label_smoothing)
        return functional.cross_entropy(logits + self.class_prior.log(), targets)


class DistillationTask(ClassificationTask):
    """Knowledge distillation: (1 - soft_weight) * label loss + soft_weight * teacher loss.

    The teacher loss is the KL divergence of the softened logits. With a `projector`, which maps the input of
    the submodule `head_name` to the teacher's features, it adds `feature_weight` times their cosine distance,
    after subtracting any `feature_mean` from the teacher's.
    """

    feature_mean: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        label_smoothing: float,
        config: DistillationConfig,
        head_name: str | None = None,
        projector: nn.Module | None = None,
        feature_mean: Tensor | None = None,
        class_prior: NDArray[np.float64] | None = None,
    ) -> None:
        super().__init__(network, label_smoothing, class_prior)
        self.config = config
        self.head_name = head_name
        self.projector = projector
        self.register_buffer("feature_mean", feature_mean)

    def forward(self, batch: Batch) -> Tensor:
        if batch.teacher_targets is None:
            raise ValueError("`DistillationTask` requires `batch.teacher_targets`.")
        with capture_input(self.network.get_submodule(self.head_name or "")) as head_inputs:
            logits = self.compute_logits(batch.inputs)
        label_loss = self.compute_label_loss(logits, batch)

        teacher_logits = batch.teacher_targets.logits
        target_count = len(teacher_logits)
        teacher_loss = self._compute_logit_loss(logits[:target_count], teacher_logits)
        if self.projector is not None:
            teacher_features = batch.teacher_targets.features
            if self.feature_mean is not None:
                teacher_features = teacher_features - self.feature_mean
            student_features = self.projector(pool_features(head_inputs[0][:target_count])).float()
            feature_loss = 1 - functional.cosine_similarity(student_features, teacher_features).mean()
            teacher_loss = teacher_loss + self.config.feature_weight * feature_loss
        return (1 - self.config.soft_weight) * label_loss + self.config.soft_weight * teacher_loss

    def _compute_logit_loss(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        temperature = self.config.temperature
        student_logits = student_logits / temperature
        teacher_logits = teacher_logits / temperature
        if self.config.divergence == "forward":
            divergence = compute_kl_divergence(student_logits, teacher_logits)
        else:
            divergence = compute_kl_divergence(teacher_logits, student_logits)
        # The factor keeps the gradient's magnitude independent of the temperature.
        return temperature**2 * divergence


def create_task(
    network: nn.Module,
    config: TrainingConfig,
    *,
    class_prior: NDArray[np.float64] | None = None,
    has_teacher: bool,
    head_name: str | None = None,
    projector: nn.Module | None = None,
    feature_mean: Tensor | None = None,
) -> TrainingTask:
    """Return a `DistillationTask` if the batches have teacher targets, and else a `ClassificationTask`."""
    if not has_teacher or config.distillation is None:
        return ClassificationTask(network, config.label_smoothing, class_prior)
    return DistillationTask(
        network,
        config.label_smoothing,
        config.distillation,
        head_name=head_name,
        projector=projector,
        feature_mean=feature_mean,
        class_prior=class_prior,
    )


def compute_kl_divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the batch mean of KL(softmax(target_logits) || softmax(logits)). Both are [batch, classes]."""
    log_probabilities = functional.log_softmax(logits, dim=1)
    target_log_probabilities = functional.log_softmax(target_logits, dim=1)
    return functional.kl_div(
        log_probabilities, target_log_probabilities, reduction="batchmean", log_target=True
    )
