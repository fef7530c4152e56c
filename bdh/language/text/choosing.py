"""Which of a folder's files are data, and to which split each belongs."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from bdh.language.text.config import DatasetConfig
from bdh.language.text.documents import format_of
from bdh.runtime.listing import DEV, MAY_NAME_SPLIT, TEST, TRAIN, some, split_named, words_of

logger = logging.getLogger(__name__)

_PAPER = r"(readme|licen[cs]e|copying|notice|citation|changelog|(sha\d+|md5|check)sums?)%s(\.(md|txt|rst|cff|bib))?"
_TAG = r"([-_]([a-z]{2}([-_][a-z]{2})?|mit|apache|bsd|l?gpl|cc0|cc[-_]by|data(set)?|code|first))?"
_PAPERWORK = {1: re.compile(_PAPER % r"([-_]\w+)?", re.IGNORECASE), 2: re.compile(_PAPER % _TAG, re.IGNORECASE)}
_METADATA = re.compile(
    r"(dataset[-_](infos?|dict|metadata)|datapackage|croissant|manifest|meta(data)?|state)\.(json|ya?ml|pkl)",
    re.IGNORECASE,
)
_SCRIPT = re.compile(r".*\.(py|ipynb|sh|bash|bat|ps1|r|pl|rb|js|ts|sql|ya?ml|toml|cfg|ini)|makefile", re.IGNORECASE)
_CODE = re.compile(r".*\.(c|cc|cpp|h|hpp|rs|go|java|kt|cs|php|lua|jl|swift|tsx|jsx)", re.IGNORECASE)
_OF_A_PROGRAM = re.compile(r"(requirements.*|cmakelists)\.txt|(package(-lock)?|.*config|settings)\.json", re.IGNORECASE)
_FEW_SCRIPTS = 10


def data_among(files: list[Path], config: DatasetConfig) -> list[Path]:
    """Leaves out the files that only describe or prepare a data set. Among code or Markdown, they are text too."""
    paperwork = _PAPERWORK[config.lineage.rules]
    data = [file for file in files if not paperwork.fullmatch(file.name) and not _METADATA.fullmatch(file.name)]
    if config.lineage.rules > 1:
        data = _without_scripts(data, config)
    kept = data if _is_data_set(data, config) else [file for file in files if not _METADATA.fullmatch(file.name)]
    if not kept or len(kept) == len(files):
        return files
    names = sorted({file.name for file in set(files) - set(kept)})
    logger.warning("Leaving out what describes or prepares the data: %s", some(names))
    return kept


def _is_data_set(files: Sequence[Path], config: DatasetConfig) -> bool:
    return all(".txt" in file.name.lower() for file in files) or any(
        format_of(file, config) != "text" for file in files
    )


def _without_scripts(files: list[Path], config: DatasetConfig) -> list[Path]:
    scripts = {file for file in files if _SCRIPT.fullmatch(file.name)}
    if not 0 < len(scripts) <= _FEW_SCRIPTS or any(_CODE.fullmatch(file.name) for file in files):
        return files
    rest = [file for file in files if file not in scripts and not _OF_A_PROGRAM.fullmatch(file.name)]
    return rest if rest and _is_data_set(rest, config) else files


def _splits(files: Sequence[Path]) -> dict[Path, int]:
    """Of the files that have a split's name, or lie in a folder that has.

    A name with other words, such as wiki_test.txt, counts beside train.txt, wiki_train.txt or wiki.txt.
    """
    base = os.path.commonpath([os.path.dirname(file) for file in files])
    paths = {
        file: os.fspath(file)[len(base) :].strip(os.sep).split(os.sep)
        for file in files
        if MAY_NAME_SPLIT.search(os.fspath(file), len(base))
        and not (_SCRIPT.fullmatch(file.name) or _CODE.fullmatch(file.name))
    }
    parts = {part for each in paths.values() for part in each}
    exact = {part: next((s for s in map(split_named, part.split(".")) if s is not None), None) for part in parts}
    loose = {part: split_named(part, loosely=True) for part in parts}

    def rest(name: str) -> tuple[str, ...]:
        return tuple(word for word in words_of(name) if split_named(word) is None)

    trains = [part for part in parts if loose[part] == TRAIN]
    partners = {*map(rest, trains), *(rest(file.name) for file in files if paths and file not in paths)}
    plain_train = TRAIN in exact.values()
    named = {
        part: split if (split := exact[part]) is not None else loose[part]
        for part in parts
        if exact[part] is not None or plain_train or rest(part) in partners
    }
    found = {
        file: next((named[part] for part in each if named.get(part) is not None), None) for file, each in paths.items()
    }
    return {file: split for file, split in found.items() if split is not None and (split != DEV or trains)}


def by_name(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Those that train and those that validate. Test files are left out, unless they are all that was named."""
    splits = _splits(files) if len(files) > 1 else {}
    train = [file for file in files if splits.get(file, TRAIN) == TRAIN]
    validation = [file for file in files if TRAIN < splits.get(file, TRAIN) < TEST]
    if not (train or validation):
        return files, []
    if tests := [file for file, split in splits.items() if split == TEST]:
        logger.info("Leaving out the test split, which bdh evaluate scores when you name it: %s", some(tests))
    return (train, validation) if train else (validation, [])
