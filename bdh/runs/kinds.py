"""The kinds of run, and what sets each apart."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.language.data import Rows, open_rows
from bdh.language.task import NextTokenTask
from bdh.language.tokenizers import read_tokenizer
from bdh.language.trained import LanguageModel
from bdh.reasoning.config import ReasoningConfig
from bdh.reasoning.data import PuzzleData
from bdh.reasoning.task import ReasoningTask
from bdh.reasoning.trained import ReasoningModel
from bdh.training.config import RunConfig
from bdh.training.run_folder import RunFolder
from bdh.training.task import Task, Variables
from bdh.vision.config import VisionConfig
from bdh.vision.objectives.classify import ClassifyTask
from bdh.vision.objectives.distill import DistillTask
from bdh.vision.objectives.lejepa import LejepaTask
from bdh.vision.objectives.mae import MaeTask
from bdh.vision.saccade.task import SaccadeTask
from bdh.vision.saccade.trained import SaccadeModel
from bdh.vision.trained import VisionModel


@dataclasses.dataclass(frozen=True)
class Kind:
    schema: type[RunConfig]
    presets: str  # the folder under configs/ that has its presets
    general: tuple[str, ...]  # the base, and other presets for no particular model, which training.init_from outranks
    model_table: str
    make_task: Callable[[Any, RunFolder | None], Task]  # given the run whose weights it will meet, if any
    read: Callable[[Any, RunFolder | None], Any]  # only its data: their `fingerprint` and `extents`
    open: Callable[[Any, RunFolder, Variables, int], Any]


def with_dataset(config: Any, **changes: Any) -> Any:
    return dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, **changes))


def rows_for(config: LanguageConfig, origin: RunFolder | None, grow: bool = True) -> Rows:
    return open_rows(config, read_tokenizer(origin.path / "vocab.json") if origin else None, grow)


def _language_task(config: LanguageConfig, origin: RunFolder | None) -> Task:
    return NextTokenTask(config, rows_for(config, origin))


def _open_language(config: LanguageConfig, folder: RunFolder, variables: Variables, step: int) -> LanguageModel:
    return LanguageModel(config, variables, read_tokenizer(folder.path / "vocab.json"), step)


def _vision_task(config: VisionConfig, origin: RunFolder | None) -> Task:
    tasks: dict[str, Callable[[VisionConfig], Task]] = {
        "classify": ClassifyTask,
        "distill": DistillTask,
        "lejepa": LejepaTask,
        "mae": MaeTask,
        "saccade": SaccadeTask,
    }
    return tasks[config.mode.type](config)


def _images(config: VisionConfig, origin: RunFolder | None) -> SimpleNamespace:
    task = _vision_task(config, origin)
    return SimpleNamespace(fingerprint=task.fingerprint(), extents=task._extents())


def _open_vision(config: VisionConfig, folder: RunFolder, variables: Variables, step: int) -> VisionModel:
    kind = SaccadeModel if config.mode.type == "saccade" else VisionModel
    return kind(config, variables, step, folder.class_names())


def _open_reasoning(config: ReasoningConfig, folder: RunFolder, variables: Variables, step: int) -> ReasoningModel:
    return ReasoningModel(config, variables, step)


KINDS = {
    "language": Kind(LanguageConfig, "", ("base.py",), "model", _language_task, rows_for, _open_language),
    "vision": Kind(
        VisionConfig, "vision", ("vision/base.py", "vision/classify.py"), "vision", _vision_task, _images, _open_vision
    ),
    "reasoning": Kind(
        ReasoningConfig,
        "",
        ("sudoku.py",),
        "model",
        lambda config, _: ReasoningTask(config),
        lambda config, _: PuzzleData(config.dataset),
        _open_reasoning,
    ),
}


def kind_named(name: Any) -> Kind:
    if not isinstance(name, str) or name not in KINDS:
        raise Error(f"kind must be one of {', '.join(KINDS)}, not {name!r}")
    return KINDS[name]
