"""The table of stage kinds."""

import pkgutil
from dataclasses import dataclass

from plantcompress.recipe.config import StageConfig
from plantcompress.recipe.schema import StageSpec


@dataclass(frozen=True)
class StageEntry:
    """A stage kind's recipe keys, its resolved values and its implementation, each as "module:attribute".

    Planning a recipe imports the spec and the config, so their modules must not import torch on load.
    """

    spec_name: str
    config_name: str
    runner_name: str

    @property
    def spec(self) -> type[StageSpec]:
        return pkgutil.resolve_name(self.spec_name)

    @property
    def config(self) -> type[StageConfig]:
        return pkgutil.resolve_name(self.config_name)


STAGES = {
    "load": StageEntry(
        "plantcompress.recipe.schema:LoadSpec",
        "plantcompress.recipe.config:LoadConfig",
        "plantcompress.stages.load:run_load_stage",
    ),
    "pretrain": StageEntry(
        "plantcompress.recipe.schema:PretrainSpec",
        "plantcompress.recipe.config:PretrainConfig",
        "plantcompress.stages.pretrain:run_pretrain_stage",
    ),
    "train": StageEntry(
        "plantcompress.recipe.schema:TrainSpec",
        "plantcompress.recipe.config:TrainConfig",
        "plantcompress.stages.train:run_train_stage",
    ),
    "distill": StageEntry(
        "plantcompress.recipe.schema:DistillSpec",
        "plantcompress.recipe.config:TrainConfig",
        "plantcompress.stages.train:run_train_stage",
    ),
    "prune": StageEntry(
        "plantcompress.recipe.schema:PruneSpec",
        "plantcompress.recipe.config:PruneConfig",
        "plantcompress.stages.prune:run_prune_stage",
    ),
    "quantize": StageEntry(
        "plantcompress.recipe.schema:QuantizeSpec",
        "plantcompress.recipe.config:QuantizeConfig",
        "plantcompress.stages.quantize:run_quantize_stage",
    ),
}
