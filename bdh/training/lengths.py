"""Making a run longer. Under the WSD schedule it goes on from before its decay, and the shorter run stays whole."""

import itertools
import logging

import numpy as np
from etils import epath

from bdh.runtime.buckets import entries
from bdh.runtime.files import writing
from bdh.training import checkpoints
from bdh.training.optimizer import make_schedule
from bdh.training.run_folder import RESULTS, RunFolder
from bdh.training.trainer import Trainer

logger = logging.getLogger(__name__)

_OF_THE_END = ("samples", "curves.png", "report.html")


def lengthen(trainer: Trainer, folder: RunFolder) -> int | None:
    """Readies the folder. Returns its length so far, unless the run will be like one that had the new length."""
    if not folder.has_checkpoint() or (before := folder.identity().total_steps) == trainer.total_steps:
        return None
    if fork := trainer.config.optimizer.lr_schedule.decay_start(before):
        steps = checkpoints.saved_steps(folder.checkpoints)
        if steps[0] <= fork:
            _set_aside(folder, [step for step in steps if step > fork], f"length-{before}")
            return None
        logger.warning("The checkpoint of step %d is gone, so the run goes on from its decayed weights", fork)
    earlier = make_schedule(trainer.config.optimizer, before, trainer.task.width)
    samples = np.linspace(0, trainer.total_steps, 50).astype(np.int32)
    if any(earlier(step) != trainer.rate(step) for step in samples):
        logger.warning("The run grows from %d to %d steps, which stretches the schedule", before, trainer.total_steps)
    return before


def _set_aside(folder: RunFolder, decayed: list[int], name: str) -> None:
    """Nothing is removed before the copy is a whole run, so a kill at any point loses nothing."""
    if not decayed:
        return

    def suits(place: epath.Path) -> bool:
        """A whole run there is of an earlier try, after which this one may have trained otherwise."""
        pairs = ((folder.checkpoints / str(step), place / "checkpoints" / str(step)) for step in decayed)
        return not (place / "run.json").exists() or all(itertools.starmap(checkpoints.are_copies, pairs))

    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    place = next(filter(suits, map(folder.path.joinpath, names)))
    with writing(place):
        if not (place / "run.json").exists():
            best = checkpoints.latest_progress(folder.checkpoints).best_step
            steps = {*decayed, best} & set(checkpoints.saved_steps(folder.checkpoints))
            for part in (*sorted(RESULTS), *(f"checkpoints/{step}" for step in steps), "run.json"):
                _copy(folder.path / part, place / part)
        for entry in entries(folder.path):
            if entry.name in _OF_THE_END:
                entry.rmtree() if entry.is_dir() else entry.unlink()
        checkpoints.remove(folder.checkpoints, decayed)
    logger.info("Going on from before the decay. The shorter run is now %s", place)


def _copy(source: epath.Path, target: epath.Path) -> None:
    if source.is_dir():
        for entry in entries(source):
            _copy(entry, target / entry.name)
    elif source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.copy(target, overwrite=True)
