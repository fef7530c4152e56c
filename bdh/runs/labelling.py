"""A vision model applied to files and folders: their features, or their classes."""

import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bdh.analysis.tables import csv_line
from bdh.errors import Error
from bdh.runs import loading
from bdh.runtime.files import replacing
from bdh.training.checkpoints import Which
from bdh.training.run_folder import PathLike
from bdh.vision.data import decoding
from bdh.vision.data.survey import in_threads
from bdh.vision.trained import VisionModel

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 10


def vision_model(workdir: PathLike, step: Which, trust_code: bool) -> VisionModel:
    if not isinstance(model := loading.load(workdir, step, trust_code=trust_code), VisionModel):
        raise Error(f"{workdir} is not a vision run")
    return model


def _summaries(model: VisionModel, places: Sequence[str]) -> Iterator[tuple[list[Path], np.ndarray]]:
    """Of the readable images, a batch at a time."""
    files = [file for place in places for file in model.files(place)]
    waiting, done, reported = list[Path](), 0, time.monotonic()

    def pixels(file: Path) -> decoding.Pixels:
        try:
            return model._framed(file)
        except decoding.TooLarge as error:
            raise decoding.Unreadable(str(error)) from error

    def readable() -> Iterator[decoding.Pixels]:
        for file, result in zip(files, in_threads(pixels, files, 2), strict=True):
            if isinstance(result, decoding.Unreadable):
                logger.warning("Skipping %s", result)
            else:
                waiting.append(file)
                yield result

    for batch in model._grouped(readable()):
        names, waiting[:] = waiting[: len(batch)], waiting[len(batch) :]
        yield names, np.asarray(model._features(model._stacked(batch), None).summary)
        done += len(batch)
        if time.monotonic() - reported > _REPORT_SECONDS:
            logger.info("%s of %s images", f"{done:,}", f"{len(files):,}")
            reported = time.monotonic()
    if not done:
        raise Error(f"there is no readable image in {', '.join(places)}")
    logger.info("Images read: %s%s", f"{done:,}", f", and skipped {len(files) - done:,}" * (done < len(files)))


def write_embeddings(model: VisionModel, places: Sequence[str], output: PathLike) -> Path:
    """An .npz with `paths` (count,) and `features` (count, d). The features wait on disk, not in memory."""
    target, paths = Path(output).expanduser(), list[str]()
    if target.suffix.lower() != ".npz":
        raise Error(f"--output must end in .npz, not {target.name}")
    with replacing(target) as draft, tempfile.TemporaryFile(dir=draft.parent) as scratch, draft.open("wb") as file:
        for names, summaries in _summaries(model, places):
            paths += map(str, names)
            scratch.write(summaries.astype(np.float32).tobytes())
        scratch.flush()
        np.savez(file, paths=np.array(paths), features=np.memmap(scratch, np.float32, "r").reshape(len(paths), -1))
    return target


def predictions(model: VisionModel, places: Sequence[str], top_k: int = 1, format: str = "text") -> Iterator[str]:
    """A line for each image: its path, and its likeliest classes, each with its probability. Text has tabs between."""
    model._check_classifies()
    if format not in ("text", "csv"):
        raise Error(f"--format must be text or csv, not {format!r}")
    if not 0 < top_k <= len(model.classes):
        raise Error(f"--top_k must be from 1 to the model's {len(model.classes)} classes, not {top_k}")
    line = csv_line if format == "csv" else "\t".join
    if format == "csv":
        yield line(["path", *(f"{name}_{rank + 1}" for rank in range(top_k) for name in ("class", "probability"))])
    for names, summaries in _summaries(model, places):
        for name, chances in zip(names, model._probabilities(summaries), strict=True):
            best = np.argsort(-chances, kind="stable")[:top_k]
            yield line([str(name), *(cell for each in best for cell in (model.classes[each], f"{chances[each]:.4f}"))])
