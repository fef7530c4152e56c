"""The run whose weights another command meets, and what that brings with it: a vocabulary, and data seen before."""

import contextlib
import dataclasses
from typing import Any

from bdh.config import build, in_effect, to_dict
from bdh.config.layers import flatten, ignored
from bdh.errors import Error
from bdh.language.tokenizers import TokenizerConfig
from bdh.logs import log
from bdh.runs import configs
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named, with_dataset
from bdh.runs.privacy import WITHHELD
from bdh.training.config import RunConfig
from bdh.training.lineage import RULES, Lineage
from bdh.training.run_folder import RunFolder


def parent_of(config: RunConfig) -> RunFolder | None:
    if config.training.init_from is None:
        return None
    try:
        source = open_model(config.training.init_from)
        task = source.identity().task
    except Error as error:
        raise Error(f"training.init_from: {error}") from error
    if task != config.kind:
        raise Error(f"training.init_from ({config.training.init_from}) is a {task} run, not a {config.kind} run")
    return source


def lineage_of(folder: RunFolder, trust_code: bool = False) -> Lineage:
    """A run that has no record of its data gets one from those, if they are still as they were."""
    lineage = folder.lineage()
    if lineage.held_out is None and lineage.fingerprint:
        with contextlib.suppress(Error):
            config = with_dataset(configs.stored(folder, (), trust_code, reads_data=True), lineage=lineage)
            data = kind_named(config.kind).read(config, folder)
            if is_own(config, lineage, data.fingerprint):
                found = lineage.after(data.extents, lineage.fingerprint)
                return dataclasses.replace(found, complete=not config.training.init_from)
    return lineage


def is_own(config: Any, lineage: Lineage, fingerprint: str) -> bool:
    """Whether these are the data, and the split, that the weights last trained with."""
    if fingerprint == lineage.fingerprint:
        return True
    tokenizer = getattr(config.dataset, "tokenizer", None)
    if lineage.rules > 1 or not lineage.fingerprint or not tokenizer or tokenizer.type != "char":
        return False
    fresh = with_dataset(config, tokenizer=dataclasses.replace(tokenizer, vocab_path=None))  # whose ids were wider
    return kind_named(config.kind).read(fresh, None).fingerprint == lineage.fingerprint


def for_training(config: Any, folder: RunFolder | None = None) -> tuple[Any, RunFolder | None]:
    """The config with the lineage that it goes on from, and the run whose vocabulary it must keep."""
    if folder and folder.has_checkpoint():
        stored, tokenizer = folder.stored_config(), getattr(config.dataset, "tokenizer", None)
        theirs = in_effect(build(TokenizerConfig, stored["dataset"].get("tokenizer", {})))
        made = theirs.type in ("subword", "pretrained") and tokenizer == theirs  # making it again might give another
        kept = stored["training"]["init_from"] or config.training.init_from or made
        return with_dataset(config, lineage=folder.lineage()), folder if kept else None
    parent = parent_of(config)
    lineage = dataclasses.replace(lineage_of(parent), rules=RULES) if parent else Lineage()
    return with_dataset(config, lineage=lineage), parent


def check_tokenizer(config: RunConfig, parent: RunFolder | None) -> None:
    """Weights go with their own vocabulary, so another one that the user names cannot be had."""
    theirs, ours = flatten(parent.stored_config()) if parent else {}, flatten(to_dict(config))
    for key, value in theirs.items():
        if key.startswith("dataset.tokenizer.") and value not in (ours[key], WITHHELD):
            reason = f"these weights keep their own vocabulary, made with {value!r}"
            if key.endswith((".type", ".name")):
                raise Error(f"{key} is {ours[key]!r}, but {reason}; leave that key out, or give it that value")
            log(ignored(key, ours[key], reason))
