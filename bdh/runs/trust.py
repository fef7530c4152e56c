"""What a run folder may ask for beside computing. It may be someone else's, so that takes the user's word.

A value that the user has once trained with, or trusted, is remembered in the cache, and needs no word again.
"""

import logging
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from bdh.config import in_effect, to_dict
from bdh.config.layers import flatten
from bdh.errors import Error
from bdh.language.text.corpus import vocabulary_path
from bdh.runtime.cache import cache_folder, digest
from bdh.runtime.files import is_remote, write_atomically
from bdh.training.config import RunConfig
from bdh.training.run_folder import RunFolder
from bdh.vision.teacher import TeacherConfig

logger = logging.getLogger(__name__)

FETCHES = dict.fromkeys(("dataset.url", "dataset.repo_id", "mode.teacher.name"), "fetch from there")
WRITES = {"dataset.tokenizer.vocab_path": "write there", "training.wandb_project": "upload there"}
_CACHE = "dataset.cache_dir"
_CURE = "If you trust it, pass trust_code=True, or --trust_code to a command."


def _outward(config: RunConfig) -> dict[str, str]:
    values = flatten(to_dict(in_effect(config)))
    outward = {key: value for key, value in values.items() if _option(key) in (_CACHE, *FETCHES, *WRITES)}
    return {key: value for key, value in outward.items() if value not in (None, TeacherConfig.name)}


def _option(key: str) -> str:
    """A key of a mixture's part asks for what that of a whole data set does."""
    return re.sub(r"^dataset\.parts\.[^.]+", "dataset", key)


def _mark(key: str, value: str) -> Path:
    return cache_folder() / "trusted" / digest([_option(key), value])


def remember(config: RunConfig) -> None:
    for key, value in _outward(config).items():
        if not _mark(key, value).exists():
            write_atomically(_mark(key, value), "")


def checked(config: Any, run: object, stated: Collection[str], asks: dict[str, str], trust_code: bool) -> Any:
    """A config that comes from `run` but for the `stated` keys, without another's cache folder; or a refusal."""
    if trust_code:
        remember(config)
    for key, value in _outward(config).items():
        if key in stated or _mark(key, value).exists():
            continue
        if _option(key) == _CACHE:
            logger.info("Using your own cache, not the run's %s=%s", key, value)
            config = config.replaced(key, None)
        elif _option(key) in asks and not _is_idle(config, key, value):
            raise Error(f"{run} has {key}={value}, which would {asks[_option(key)]}\n{_CURE} Or set that key yourself.")
    return config


def _is_idle(config: Any, key: str, value: str) -> bool:
    if key == "mode.teacher.name":
        return config.mode.teacher.type == "features" or os.path.isdir(os.path.expanduser(value))
    if key == "dataset.tokenizer.vocab_path":
        return bool(config.training.init_from) or os.path.exists(vocabulary_path(config.dataset) or "")
    return False


def _links(entry: Path) -> Iterator[Path]:
    if entry.is_symlink():
        yield entry
    elif entry.is_dir() and entry.name != "wandb":  # which keeps links of its own
        yield from (link for inner in entry.iterdir() for link in _links(inner))


def check_links(folder: RunFolder, names: Collection[str], verb: str, trust_code: bool) -> None:
    """Refuses a link out of the folder among these entries. Its checkpoints may lie elsewhere, but in no other run."""
    if trust_code or is_remote(folder.path):
        return
    root = Path(folder.path)
    for link in (link for name in sorted(names) for link in _links(root / name)):
        target = Path(os.path.realpath(link))
        moved = (
            link == Path(folder.checkpoints) and folder.has_checkpoint() and not (target.parent / "run.json").exists()
        )
        if not (target.is_relative_to(root) or moved):
            raise Error(f"{link} is a link to {target}, which this would {verb}\n{_CURE} Or replace the link.")
