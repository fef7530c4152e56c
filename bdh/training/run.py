"""A whole run: its folder, its starting state, the loop and its sinks."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from etils import epath
from jaxtyping import PyTree

from bdh.config import to_dict
from bdh.errors import Error
from bdh.runtime import hosts
from bdh.runtime.buckets import appears
from bdh.runtime.mesh import describe_mesh
from bdh.training import checkpoints, lengths, provenance
from bdh.training.checkpoints import Checkpointer, Progress
from bdh.training.config import RunConfig, TrainingConfig
from bdh.training.events import End, Record, Sink, Start
from bdh.training.loggers import wandb
from bdh.training.loggers.console import ProgressSink, SummarySink
from bdh.training.loggers.costs import CostsSink
from bdh.training.loggers.files import ArtifactSink, JsonLinesSink, TensorBoardSink
from bdh.training.loggers.plots import CurvesSink
from bdh.training.loop import Loop, validation_events
from bdh.training.loss_scaling import LossScale
from bdh.training.processors import BackgroundProcessor, Guarded, Processor
from bdh.training.profiling import Profiler
from bdh.training.run_folder import Identity, RunFolder
from bdh.training.signals import deferred_signals
from bdh.training.step import TrainState
from bdh.training.stopwatch import Stopwatch
from bdh.training.task import Variables
from bdh.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """What `bdh.train` returns.

    Attributes:
        workdir: the run folder.
        state: the final `step`, `variables`, `params`, `optimizer` state and `carry`, and any `average` of the params.
        history: the lines of metrics.jsonl.
    """

    workdir: epath.Path
    state: TrainState = dataclasses.field(repr=False)
    history: list[Record] = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        """So a run stands for its folder, as in `bdh.load(run)`."""
        return os.fspath(self.workdir)

    @property
    def metrics(self) -> dict[str, Record]:
        """The last line of each split, as in `run.metrics["valid"]["loss"]`."""
        return {record["split"]: record for record in self.history}


class Description(NamedTuple):
    """How a run was made."""

    stated: RunConfig  # the config as it was set, which the folder keeps
    identity: Identity
    detail: str  # joins the first log line
    files: Mapping[str, str]
    facts: Record  # join its line of starts.jsonl


def train(
    trainer: Trainer,
    description: Description,
    folder: RunFolder | None,
    sinks: Sequence[Sink],
    history: bool,
    inherited: Variables | None,
) -> Run:
    """Starts or resumes a run. Without `history`, the result has each split's last line.

    A new run starts from the `inherited` arrays.
    """
    stated, identity, detail, files, facts = description
    config, task, options = trainer.config, trainer.task, trainer.config.training
    # All that can refuse a new run comes before its folder is made.
    if options.wandb_project:
        wandb.library()
    home = folder or RunFolder(hosts.on_leader(lambda: str(RunFolder.fresh(config.kind).path)))
    with contextlib.ExitStack() as claim, trainer.sizing.explaining_memory():

        def admit() -> int | None:
            claim.enter_context(home.claimed())
            home.check(stated)
            home.check_identity(identity, stated)
            home.set_aside()
            return lengths.lengthen(trainer, home)

        def prepare() -> None:
            home.describe(stated, identity, files)
            home.rewind(progress.step, progress.validating)
            if progress.step < trainer.total_steps:
                device = f"{describe_mesh(trainer.mesh)}, {config.product_dtype()}"
                home.note_start(provenance.describe(progress.step, device, trainer.parameter_count) | facts | grown)

        grown = {"lengthened_from": hosts.on_leader(admit)}
        checkpointer = Checkpointer(home.checkpoints, options.keep_checkpoints, options.keep_every)
        state, progress = _resumed(trainer, checkpointer) or (_first_state(trainer, inherited), Progress())
        progress.kept = sorted({*progress.kept, *hosts.on_leader(lambda: _kept_before(home, options))})
        hosts.on_leader(prepare)
        if hosts.anyone(not (hosts.is_leader() or appears(home.path / "run.json"))):
            raise Error(f"not every process sees {home.path}; choose a --workdir on a shared file system or a bucket")

        if not progress.step:
            _report_cut_warmup(trainer)
        stopwatch = Stopwatch()
        everyone = [*_standard_sinks(home, trainer, progress.step, stopwatch), *sinks] if hosts.is_leader() else []
        processor = Processor(everyone, options.log_frequency, task.summarize, progress.sums)
        heading = f"{describe_mesh(trainer.mesh)}, {detail}, {trainer.count_parameters()}"
        start = Start(f"{heading}; run folder {home.path}", progress.step, trainer.total_steps, task.unit)
        profiler = Profiler(options.profile_steps, home.path / "profile", progress.step, trainer.total_steps)
        state = _supervise(trainer, state, progress, checkpointer, processor, profiler, stopwatch, start)

        def records() -> list[Record]:
            return list(home.history() if history else {each["split"]: each for each in home.history()}.values())

        return Run(home.path, state, hosts.on_leader(records))


def _kept_before(folder: RunFolder, options: TrainingConfig) -> list[int]:
    """The checkpoints that the last command meant to keep and this one would remove."""
    if not folder.has_checkpoint():
        return []
    before, steps = folder.stored_config()["training"], checkpoints.saved_steps(folder.checkpoints)
    every = before["keep_every"] if before["keep_every"] != options.keep_every else None
    latest = steps[-before["keep_checkpoints"] :] if before["keep_checkpoints"] > options.keep_checkpoints else []
    return [step for step in steps if step in latest or (every and step % every == 0)]


def _standard_sinks(folder: RunFolder, trainer: Trainer, step: int, stopwatch: Stopwatch) -> list[Sink]:
    project, more = trainer.config.training.wandb_project, list[Sink]()
    if step < trainer.total_steps:
        more.append(CostsSink(folder.costs, trainer.step_costs(), folder.last_line(folder.costs), stopwatch))
        more += [wandb.WandbSink(project, folder, to_dict(trainer.config))] if project else []
    return [
        ProgressSink(stopwatch),
        JsonLinesSink(folder.metrics),
        ArtifactSink(folder.path / "samples"),
        TensorBoardSink(folder.path),
        CurvesSink(folder.path / "curves.png", folder.history()),
        *more,
        SummarySink(folder.path, folder.history()),
    ]


def _supervise(
    trainer: Trainer,
    state: TrainState,
    progress: Progress,
    checkpointer: Checkpointer,
    processor: Processor,
    profiler: Profiler,
    stopwatch: Stopwatch,
    start: Start,
) -> TrainState:
    """Runs the loop, and however it ends, lands the last checkpoint and closes the sinks."""
    began, reason = time.monotonic(), "failed"
    with deferred_signals() as stop, contextlib.ExitStack() as cleanup:
        # Without its lines in metrics.jsonl a checkpoint would not resume exactly, so that sink's failure is final.
        processor.sinks = [
            sink if type(sink) is JsonLinesSink else Guarded(sink, stop.fail) for sink in processor.sinks
        ]
        events = BackgroundProcessor(processor)
        loop = Loop(trainer, state, progress, events, checkpointer, stop, profiler, stopwatch)
        cleanup.callback(lambda: events.close(End(progress.step, reason, loop.waited / (time.monotonic() - began))))
        cleanup.callback(checkpointer.wait)
        cleanup.callback(profiler.stop)
        events.emit(start)
        outcome = loop.run()
        checkpointer.wait()
        reason = outcome
    return loop.state


def _resumed(trainer: Trainer, checkpointer: Checkpointer) -> tuple[TrainState, Progress] | None:
    """Under dtype=auto, a run may come from a device that had no need of a loss scale."""
    restored, wanted = checkpointer.restore(trainer.abstract_state), trainer.abstract_state.loss_scale
    if restored is None or wanted is None or restored[0].loss_scale is not None:
        return restored
    fresh = jax.jit(LossScale.initial, out_shardings=wanted.factor.sharding)()
    return restored[0]._replace(loss_scale=fresh), restored[1]


def _first_state(trainer: Trainer, inherited: Variables | None) -> TrainState:
    state = trainer.initial_state()
    if inherited is None:
        return state
    variables = jax.tree.map(
        lambda fresh, old: fresh if old is None else jax.device_put(old, fresh.sharding), state.variables, inherited
    )
    average = None if state.average is None else jax.tree.map(jnp.copy, variables["params"])
    return state._replace(variables=variables, average=average)


def _report_cut_warmup(trainer: Trainer) -> None:
    options, steps = trainer.config.optimizer, trainer.total_steps
    plan = options.lr_schedule
    if plan and steps < 4 * (warmup := plan.warmup_steps or 0) and plan.type in ("constant", "cosine", "linear", "wsd"):
        highest = jax.jit(lambda: jnp.max(trainer.rate(jnp.arange(min(steps, warmup)))))()
        if (share := float(highest) / (plan.initial_lr or options.learning_rate)) < 0.7:
            logger.warning(
                "A run of %d steps reaches only %.0f%% of its learning rate; lower %swarmup_steps from %d",
                *(steps, 100 * share, plan.prefix, warmup),
            )


def evaluate(trainer: Trainer, variables: Variables, step: int, edits: PyTree = None) -> Record:
    """The task's metrics over its whole validation split."""
    processor = Processor([ProgressSink(Stopwatch())] if hosts.is_leader() else [], summarize=trainer.task.summarize)
    processor.emit(Start(describe_mesh(trainer.mesh), step, step, trainer.task.unit))
    try:
        with trainer.sizing.explaining_memory():
            placed = jax.device_put(
                variables, jax.tree.map(lambda leaf: leaf.sharding, trainer.abstract_state.variables)
            )
            for event in validation_events(trainer, placed | ({"edits": edits} if edits else {}), "eval", step, None):
                processor.emit(event)
    finally:
        processor.emit(End(step, "finished"))
    if "eval" not in processor.latest:
        raise Error("there is no validation data to evaluate on")
    return processor.latest["eval"]
