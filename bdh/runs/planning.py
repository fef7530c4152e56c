"""`bdh plan`: what a run would need, without training it."""

import dataclasses
import logging
from pathlib import Path

import jax
import numpy as np

from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.language.data import open_rows
from bdh.language.task import NextTokenTask
from bdh.language.text.corpus import Corpus, vocabulary_path
from bdh.language.text.windows import TextWindows
from bdh.language.tokenizers import make_tokenizer, read_tokenizer
from bdh.layer import chips
from bdh.reasoning.config import ReasoningConfig
from bdh.reasoning.task import ReasoningTask
from bdh.runs import own_tasks
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named, with_dataset
from bdh.runtime import process
from bdh.runtime.config import MeshConfig
from bdh.runtime.mesh import describe_mesh
from bdh.training.config import RunConfig
from bdh.training.task import Task
from bdh.training.trainer import Trainer
from bdh.vision.config import VisionConfig
from bdh.vision.data import sources
from bdh.vision.data.config import ImagesConfig
from bdh.vision.task import VisionTask

logger = logging.getLogger(__name__)

_CLASSES = {"cifar10": 10, "cifar100": 100, "imagenette": 10, "cluttered_mnist": 10, "digit_sums": 19}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Bytes and rows are those of one device."""

    device: str
    dtype: str
    parameters: int
    flops: int  # of a step, on all devices
    rows: int
    micro_batches: int
    state_bytes: int  # weights, optimizer state, carry and the batch
    work_bytes: int
    available_bytes: int | None
    compiled: bool  # whether the bytes are the compiler's
    advice: str

    @property
    def fits(self) -> bool:
        return self.available_bytes is None or self.state_bytes + self.work_bytes <= self.available_bytes

    def __str__(self) -> str:
        def gigabytes(size: int) -> str:
            return f"{size / 1e9:,.{2 if size > 1e8 else 3}f} GB"

        parts = f"{gigabytes(self.state_bytes)} of state and {gigabytes(self.work_bytes)} of work space"
        lines = {
            "device": f"{self.device}, {self.dtype}",
            "parameters": f"{self.parameters:,}",
            "FLOPs": f"{self.flops:.3g} a step, in matrix products",
            "micro-batches": f"{self.micro_batches} of {self.rows // self.micro_batches} rows on each device",
            "memory": f"{gigabytes(self.state_bytes + self.work_bytes)} a device: {parts}, "
            + ("by the compiler" if self.compiled else "estimated"),
        }
        if self.available_bytes:
            verdict = "yes" if self.fits else "no"
            lines["fits"] = f"{verdict}; JAX may use {gigabytes(self.available_bytes)}" + f". {self.advice}" * (
                not self.fits
            )
        return "\n".join(f"{name:<15}{text}" for name, text in lines.items())


def stand_in_task(config: RunConfig) -> Task:
    """A task with the run's shapes, which reads its data only where they depend on it."""
    if own_tasks.named(config := own_tasks.settled(config)):
        return own_tasks.make(config)
    if isinstance(config, LanguageConfig):
        source = config.training.init_from
        tokenizer = read_tokenizer(open_model(source).path / "vocab.json") if source else None
        known = tokenizer or make_tokenizer(config.dataset.tokenizer, vocabulary_path(config.dataset))
        if known is None or getattr(known, "is_empty", False):
            return NextTokenTask(config, open_rows(config, tokenizer))
        text = np.zeros(config.training.block_size + 1, np.int32)
        corpus = Corpus(text, text, np.zeros(1, int), known, ())
        return NextTokenTask(config, TextWindows(corpus, config.training.block_size, config.training.carry_state))
    if isinstance(config, ReasoningConfig):
        made = config.dataset.type == "sudoku" or not config.dataset.path  # only a file of mazes decides a shape
        few = with_dataset(config, path=None, validation_files=(), validation_size=1)
        return ReasoningTask(few if made else config)
    assert isinstance(config, VisionConfig)
    make_task, data = kind_named(config.kind).make_task, config.dataset
    if config.mode.teacher.type == "features" or config.mode.own_resolution:  # then the images decide the shapes
        return make_task(config, None)
    shapes = ImagesConfig(max_records=2, load_size=data.load_size, cache_dir=data.cache_dir)
    task = make_task(dataclasses.replace(config, dataset=shapes), None)
    assert isinstance(task, VisionTask)
    if data.type == "image_folder" and Path(data.path or "").expanduser().is_dir():
        task.source = task.source._replace(names=sources.locate(data, config.canvas.size).names)
    elif data.type == "image_folder":
        logger.warning(
            "dataset.path: %s is not a folder, so this plan is for %d classes", data.path, task.source.classes
        )
    else:
        task.source = task.source._replace(names=sources.numbered(_CLASSES.get(data.type, task.source.classes)))
    return task


def plan(config: RunConfig, device: str | None = None) -> Plan:
    """For this machine's devices, by compiling the step, or for an absent `device`, by an estimate."""
    chip = None if device is None else chips.CHIPS.get(device.lower().replace("_", "-").removesuffix("gb"))
    if device is not None and chip is None:
        raise Error(f"--device must be one of {', '.join(chips.CHIPS)}, not {device!r}")
    devices = process.start(dataclasses.replace(config.runtime, backend="cpu") if chip else config.runtime)
    config = config.for_chip(chip) if chip else config
    with process.placed(config.runtime, devices):
        task = stand_in_task(config)
        if chip:
            mesh = config.runtime.mesh
            absent = MeshConfig(data=mesh.data or 1, neuron=mesh.neuron or 1)
            trainer = Trainer(task, config, devices[:1], absent_mesh=absent)
            name = f"{(absent.data or 1) * (absent.neuron or 1)} × {chip.name}"
        else:
            trainer = Trainer(task, config, devices)
            name = describe_mesh(trainer.mesh)
        footprint = trainer.sizing.footprint(trainer.split.micro_batches)
        state_bytes, work_bytes = footprint.state_bytes, footprint.work_bytes
        if not chip:
            with jax.set_mesh(trainer.mesh):
                memory = trainer.step.lower(*trainer.abstract_arguments()).compile().memory_analysis()
            assert memory is not None
            state_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
            work_bytes = memory.temp_size_in_bytes
        return Plan(
            device=name,
            dtype=str(config.product_dtype()),
            parameters=trainer.parameter_count,
            flops=footprint.flops * trainer.split.devices,
            rows=config.training.batch_size // trainer.split.devices,
            micro_batches=trainer.split.micro_batches,
            state_bytes=state_bytes,
            work_bytes=work_bytes,
            available_bytes=trainer.sizing.chip.memory,
            compiled=chip is None,
            advice=trainer.sizing.advice(),
        )
