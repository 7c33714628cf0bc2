"""Rank a model's channels and attention heads by importance, and remove the least important."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from plantcompress.models.model import Model
from plantcompress.models.serialization import get_module_dimensions
from plantcompress.pruning.groups import (
    AttentionHeadGroup,
    ChannelGroup,
    PrunableGroup,
    list_removed_channels,
    remove_channels,
)
from plantcompress.pruning.verification import find_prunable_groups
from plantcompress.recipe.config import PruneConfig

MIN_CHANNEL_COUNT = 16
# Under global ranking, a group keeps at least this fraction of the width that uniform pruning would leave.
MIN_GLOBAL_WIDTH_FRACTION = 0.25
BISECTION_STEP_COUNT = 7
# Groups are widened until the model costs this fraction of its budget.
MIN_BUDGET_FRACTION = 0.97


class StructuredPruner:
    """Scores a model's prunable groups once, then creates pruned copies at any ratio.

    A group's width is its number of channels or attention heads.

    Args:
        batches: Pairs of normalized images [batch, 3, height, width] and labels [batch], for the gradients
            of first-order Taylor importance.
    """

    def __init__(self, model: Model, config: PruneConfig, batches: list[tuple[Tensor, Tensor]]) -> None:
        self.model = model
        self.config = config
        # Scoring leaves gradients in the network.
        network = deepcopy(model.network)
        groups = find_prunable_groups(model.update(network))
        self._groups = groups
        self._attention_groups = [name for name in groups if isinstance(groups[name], AttentionHeadGroup)]
        self._channel_groups = [name for name in groups if isinstance(groups[name], ChannelGroup)]
        self._scores = _compute_importance_scores(network, groups, config, batches)

    def get_widths(self) -> dict[str, int]:
        """Return the width of each group before pruning, by group name."""
        return {name: len(scores) for name, scores in self._scores.items()}

    def prune_to_ratio(self, ratio: float, base_widths: dict[str, int] | None = None) -> Model:
        """Return a copy of the model in which each group keeps about `1 - ratio` of its base width.

        `base_widths` defaults to the current widths. Iterative pruning passes those of its first round.
        """
        return self._prune_to_widths(self._compute_widths(ratio, base_widths))

    @cached_property
    def smallest_model(self) -> Model:
        """The model with every group at its minimum width."""
        return self.prune_to_ratio(1)

    def prune_to_budget(self, compute_cost: Callable[[Model], float], budget: float) -> Model:
        """Bisect for the lowest ratio whose cost is within `budget`; if none is, return `smallest_model`."""
        if compute_cost(self.model) <= budget:
            return self.prune_to_ratio(0)
        lower_ratio = 0.0
        upper_ratio = 1.0
        for _ in range(BISECTION_STEP_COUNT):
            ratio = (lower_ratio + upper_ratio) / 2
            if compute_cost(self.prune_to_ratio(ratio)) <= budget:
                upper_ratio = ratio
            else:
                lower_ratio = ratio
        return self._widen_within_budget(self._compute_widths(upper_ratio), compute_cost, budget)

    def _widen_within_budget(
        self, widths: dict[str, int], compute_cost: Callable[[Model], float], budget: float
    ) -> Model:
        """Spend what rounding leaves of `budget`, widening the group with the best removed unit each time."""
        model = self._prune_to_widths(widths)
        cost = compute_cost(model)
        names = [name for name, width in self.get_widths().items() if widths[name] < width]
        while names and cost < MIN_BUDGET_FRACTION * budget:
            name = max(names, key=lambda name: self._scores[name].topk(widths[name] + 1).values[-1].item())
            full_width = self._groups[name].width
            candidate_widths = widths | {name: min(widths[name] + self._get_multiple(name), full_width)}
            candidate = self._prune_to_widths(candidate_widths)
            candidate_cost = compute_cost(candidate)
            if candidate_cost <= budget:
                model = candidate
                cost = candidate_cost
                widths = candidate_widths
            if candidate_cost > budget or widths[name] == full_width:
                names.remove(name)
        return model

    def _compute_widths(self, ratio: float, base_widths: dict[str, int] | None = None) -> dict[str, int]:
        """Return the width that each group keeps at `ratio`."""
        base_widths = base_widths or self.get_widths()
        target_widths = {name: (1 - ratio) * width for name, width in base_widths.items()}
        if self.config.scope == "global":
            # Scores of heads and of channels are not comparable, so each kind has its own ranking.
            target_widths |= self._rank_globally(self._attention_groups, target_widths)
            target_widths |= self._rank_globally(self._channel_groups, target_widths)
        return {name: self._round_width(name, target_widths[name]) for name in self._groups}

    def _prune_to_widths(self, widths: dict[str, int]) -> Model:
        """Return a copy of the model in which each group keeps its `widths[name]` most important units."""
        removed_units = {}
        for name, group in self._groups.items():
            ranked_indices = self._scores[name].argsort(descending=True, stable=True).tolist()
            removed_units[group] = ranked_indices[widths[name] :]
        network = remove_channels(self.model.network, list_removed_channels(removed_units))

        previous_dimensions = get_module_dimensions(self.model.network)
        changed_dimensions = {
            name: dimensions
            for name, dimensions in get_module_dimensions(network).items()
            if dimensions != previous_dimensions.get(name)
        }
        return self.model.update(network, shapes=self.model.metadata.shapes | changed_dimensions)

    def _rank_globally(self, names: list[str], target_widths: dict[str, float]) -> dict[str, float]:
        """Redistribute the total target width of the groups `names` by one score threshold."""
        if not names:
            return {}
        sorted_scores = torch.cat([self._scores[name] for name in names]).sort(descending=True).values
        total_width = round(sum(target_widths[name] for name in names))
        kept_count = min(max(total_width, 1), len(sorted_scores))
        threshold = sorted_scores[kept_count - 1]
        widths = {}
        for name in names:
            count_above_threshold = int(torch.count_nonzero(self._scores[name] >= threshold))
            widths[name] = max(count_above_threshold, MIN_GLOBAL_WIDTH_FRACTION * target_widths[name])
        return widths

    def _round_width(self, name: str, target_width: float) -> int:
        """Return the width that the group `name` keeps. Ties round down."""
        width = len(self._scores[name])
        if target_width >= width:
            return width
        multiple = self._get_multiple(name)
        min_width = 1 if name in self._attention_groups else self.config.round_to or MIN_CHANNEL_COUNT
        return max(min_width, multiple * math.ceil(target_width / multiple - 0.5))

    def _get_multiple(self, name: str) -> int:
        """Return the number of which the pruned width of the group `name` is a multiple."""
        if name in self._attention_groups:
            return 1
        # A channel count that is not a multiple of the SIMD width can run slower than the unpruned one.
        return self.config.round_to or (16 if self._groups[name].width >= 64 else 8)


def _compute_importance_scores(
    network: nn.Module,
    groups: dict[str, PrunableGroup],
    config: PruneConfig,
    batches: list[tuple[Tensor, Tensor]],
) -> dict[str, Tensor]:
    """Return the importance of each channel or head, as a tensor of shape [width] for each group."""
    if config.importance != "taylor":
        batches = batches[:1]
    scores: dict[str, Tensor] = {}
    # Gradients of different batches cancel when accumulated, so the scores are summed instead.
    for images, labels in batches:
        network.zero_grad()
        functional.cross_entropy(network(images), labels).backward()
        for name, group in groups.items():
            batch_scores = group.compute_scores(config.importance).nan_to_num(nan=1)
            scores[name] = batch_scores + scores.get(name, 0)
    if config.scope == "global" and (config.max_size or config.max_params):
        # Every group's scores have the same mean. For a size budget, rank by importance per weight: the
        # groups with the most weights save the most bytes for the least accuracy.
        for name, group in groups.items():
            if isinstance(group, ChannelGroup):
                scores[name] /= group.count_weights()
    return scores
