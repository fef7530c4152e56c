"""The analyses that start from run folders: the report, and merging."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, cast

import numpy as np
from etils import epath
from PIL import Image

from bdh.analysis import merging, report, vision_report
from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.language.synthetic import Synthetic
from bdh.language.text.corpus import prepare
from bdh.language.trained import LanguageModel
from bdh.runs import configs, exchange, loading, origins, privacy
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named, with_dataset
from bdh.runtime.cache import cache_folder
from bdh.runtime.encodings import open_text
from bdh.runtime.files import write_atomically
from bdh.training.checkpoints import Which
from bdh.training.run_folder import IMPORTED, PathLike, RunFolder
from bdh.vision.data import sources
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import TooLarge, Unreadable

logger = logging.getLogger(__name__)

_LARGEST = 1024  # pixels a side of the report's pictures, which are all in memory at once
_STRETCHES = 10


def given_text(text: str | None, file: str | None) -> str | None:
    """The text that the flags --text and --text_file stand for."""
    if file is None:
        if text and os.path.isfile(text):
            logger.warning("Reading the words %r themselves; for the file of that name, use --text_file", text)
        return text
    if text is not None:
        raise Error("give --text or --text_file, not both")
    try:
        with open_text(Path(file).expanduser(), None) as opened:
            return "".join(iter(opened.read, ""))
    except Error as error:  # its cure is an option of data sets
        raise Error(f"--text_file: {str(error).partition('; set dataset.')[0]}; give a UTF-8 text file") from error


def _own_data(folder: RunFolder, trust_code: bool) -> Any:
    """The run's config, if its data are as they were. Otherwise it could name any of the user's files."""
    lineage, config = folder.lineage(), configs.stored(folder, (), trust_code, reads_data=True)
    if not lineage.fingerprint or privacy.withholds_data(folder.stored_config()):
        raise Error("it keeps none")
    config = with_dataset(config, lineage=lineage)
    if not origins.is_own(config, lineage, kind_named(config.kind).read(config, folder).fingerprint):
        raise Error("they have changed since the run")
    return config


def default_text(
    folder: RunFolder, lm: LanguageModel, trust_code: bool, tokens: int = 4000, split: str = "validation"
) -> tuple[str, str]:
    """A text to read, and where it is from."""
    try:
        config = _own_data(folder, trust_code)
        if config.dataset.is_synthetic:
            examples = Synthetic(config.dataset, config.training.block_size)
            rows = examples.epoch() if split == "training" else examples.validation(1)
            return lm.tokenizer.decode(rows[0]["tokens"]), f"a {split} example"
        parts = config.dataset.each_part().values()
        corpora = [prepare(each, lm.tokenizer) for each in [part for part in parts if part.weight] or [config.dataset]]
        share = tokens // len(corpora)
        if split == "training":
            ids = [part[: share // _STRETCHES] for each in corpora for part in np.array_split(each.train, _STRETCHES)]
            return lm.tokenizer.decode(np.concatenate(ids)), "stretches of the training split"
        return lm.tokenizer.decode(
            np.concatenate([each.valid[:share] for each in corpora])
        ), "the start of the validation split"
    except Error as error:
        level = logging.WARNING if folder.identity().data != IMPORTED else logging.INFO
        logger.log(level, "The run's data are out of reach, so the model reads its own sample: %s", error)
    return lm.generate(max_tokens=tokens, temperature=1.0, stop=()), "the model's own sample"


def _default_pictures(
    folder: RunFolder, size: int, trust_code: bool, count: int = 128
) -> tuple[list[Image.Image], list[str], str]:
    """Pictures to look at, their classes if they are the run's own, and where they are from."""
    try:
        source = sources.locate(_own_data(folder, trust_code).dataset, size)
        listing, classes, origin = source.val, source.names, "from the validation split"
    except Error as error:
        logger.warning("The run's data are out of reach, so the model sees generated shapes: %s", error)
        listing, classes, origin = sources.locate(ImagesConfig(), size).val, (), "generated shapes"
    pictures, truths = [], []
    for index in np.random.default_rng(0).permutation(len(listing.items))[:count]:
        with contextlib.suppress(Unreadable, TooLarge):
            pictures.append(listing.open(listing.items[index]))
            pictures[-1].thumbnail((_LARGEST, _LARGEST))
            truths += [classes[listing.labels[index]]] if len(classes) > 1 else []
    if not pictures:
        raise Error("none of the run's validation images can be read")
    return pictures, truths, origin


def analyze(
    workdir: PathLike, text: str | None = None, step: Which = "latest", *, trust_code: bool = False
) -> epath.Path:
    """Writes report.html in a run's folder.

    Args:
        workdir: the run folder. For an exported model, the report is NAME-report.html in the working directory.
        text: what a language model reads; by default its validation split, or if it has none, a sample of its own.
            A vision model sees 128 of its validation images.
        step: "latest", "best", or the step of a checkpoint.
        trust_code: lets it run the code that is stored with the run.

    Returns:
        The report's path.

    Example:
        >>> analyze("run", "3 dragons hatch").name
        'report.html'
    """
    folder = open_model(workdir)
    name, unpacked = (
        Path(workdir).name or folder.path.name,
        folder.path.is_relative_to(cache_folder().resolve() / "models"),
    )
    path = epath.Path(f"{Path(name).stem}-report.html") if unpacked else folder.path / "report.html"
    if folder.identity().task == "vision":
        if text is not None:
            raise Error(f"{workdir} is a vision run, which reads no text")
        model = loading.load(workdir, step, trust_code=trust_code)
        pictures = _default_pictures(folder, model._config.canvas.size, trust_code)
        markup = vision_report.render(model, name, list(folder.history()), *pictures)
    else:
        lm = loading.open_language_run(workdir, step, trust_code=trust_code)
        text, origin = default_text(folder, lm, trust_code) if text is None else (text, "your own")
        markup = report.render(lm, name, list(folder.history()), text, origin)
    write_atomically(path, markup)
    return path


def merge(
    first: PathLike, second: PathLike, workdir: PathLike, step: Which = "latest", *, trust_code: bool = False
) -> epath.Path:
    """Makes a run with the neurons of two others.

    Args:
        first: a language run, whose other options the new one takes.
        second: a run that differs from it at most in the number of neurons.
        workdir: a new folder.
        step: "latest", "best", or the step of a checkpoint in both.
        trust_code: lets it run the code that is stored with the runs.

    Returns:
        The new run's folder.

    Example:
        >>> import bdh
        >>> twice = bdh.load(merge("run", "run", "twice"))
        >>> twice.model.config.neurons // bdh.load("run").model.config.neurons
        2
    """
    folder = exchange.unused_folder(workdir)
    one, other = (loading.open_language_run(parent, step, trust_code=trust_code) for parent in (first, second))
    try:
        variables = merging.merged_variables(one, other)
    except Error as error:
        raise Error(f"cannot merge {first} and {second}: {error}") from error
    config = cast(LanguageConfig, configs.stored(open_model(first)))
    multiplier = sum(lm.model.config.mlp_internal_dim_multiplier for lm in (one, other))
    model = dataclasses.replace(config.model, mlp_internal_dim_multiplier=multiplier)
    own, theirs = (origins.lineage_of(open_model(parent), trust_code) for parent in (first, second))
    lineage = dataclasses.replace(own.joined(theirs.trained.items()), complete=own.complete and theirs.complete)
    exchange.write_run(folder, dataclasses.replace(config, model=model), variables, one.tokenizer, lineage)
    return folder.path
