"""Finding, and if need be fetching, the files behind each `dataset.type`."""

import dataclasses
import fnmatch
import glob
import logging
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from bdh.errors import Error
from bdh.json_types import Json
from bdh.language.text import choosing
from bdh.language.text.config import DatasetConfig
from bdh.language.text.repeats import Tally
from bdh.runtime.cache import cache_folder, digest
from bdh.runtime.download import download, hub_errors, hub_file
from bdh.runtime.listing import files_under, is_stray

logger = logging.getLogger(__name__)

_SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
_SHAKESPEARE_CHECKSUM = "sha256:86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"

_HUB_PRESETS: dict[str, dict[str, Json]] = {
    "deep_math": {
        "repo_id": "zwhe99/DeepMath-103K",
        "train_files": ["data/train-*.parquet"],
        "template": "Question:\n{question}\n\nAnswer:\n{final_answer}",
    },
    "tiny_chat": {"repo_id": "starhopp3r/TinyChat", "train_files": ["tinychat.txt"]},
    "webscale_rl": {
        "repo_id": "Salesforce/Webscale-RL",
        "train_files": ["data/part-*.parquet"],
        "template": "Context:\n{pretrain_text}\n\nDomain: {domain}\nPersona: {persona}\n\n"
        "Question: {question}\nAnswer: {answer}",
    },
    "poetry_foundation": {
        "repo_id": "suayptalha/Poetry-Foundation-Poems",
        "train_files": ["PoetryFoundationData.csv"],
        "template": "{Title}\n\n{Poem}\n\n",
    },
}


class Source(NamedTuple):
    """Local files, and the options for reading them."""

    train: list[Path]
    validation: list[Path]
    config: DatasetConfig
    skipped: frozenset[int] = frozenset()  # records of `train`, as `Tally` counts them

    def tally(self, paths: list[Path]) -> Tally:
        return Tally(self.skipped if paths is self.train else ())


class _Repository(TypedDict):
    repo_id: str
    repo_type: str
    revision: str | None


def locate(config: DatasetConfig) -> Source:
    match config.type:
        case "text":
            return Source([], [], config)
        case "python_stdlib":
            # _sysconfigdata records how this interpreter was built; it is not the library's source.
            folder = Path(sysconfig.get_path("stdlib"))
            files = sorted(path for path in folder.glob("*.py") if not path.name.startswith("_sysconfigdata"))
            if not files:
                raise Error(f"{folder} has no .py files for dataset.type python_stdlib; choose another dataset.type")
            return Source(files, [], config)
        case "shakespeare":
            checksum = _SHAKESPEARE_CHECKSUM if config.url in (None, _SHAKESPEARE_URL) else None
            folder = cache_folder(config.cache_dir)
            if config.cache_dir is None:  # the shared cache may serve several URLs
                folder = folder / "shakespeare" / ("" if checksum else digest(config.url))
            return Source([download(config.url or _SHAKESPEARE_URL, folder / "input.txt", checksum)], [], config)
        case "files":
            validation = [p for name in config.validation_files for p in _expand(name, "validation_files", config)]
            if config.whole and validation:
                return _split([], validation, config)
            return _split(_expand(config.path or "", "path", config), validation, config)
        case "parallel":
            validation = [path for name in config.validation_files for path in _by_language(name, config)]
            if config.whole and validation:
                return Source(validation, [], config)
            return _without_overlap(_by_language(config.path or "", config), validation, config)
        case _:
            return _from_hub(_with_preset(config))


def _split(train: list[Path], validation: list[Path], config: DatasetConfig) -> Source:
    if config.lineage.rules > 1:
        train, found = choosing.by_name(train)
        validation = validation or found
    return Source(validation or train, [], config) if config.whole else _without_overlap(train, validation, config)


def _identity(path: Path) -> object:
    """The same for every name of one file, links included."""
    try:
        stat = path.stat()
    except OSError:  # reading it will say why
        return path
    return (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()


def _without_overlap(train: list[Path], validation: list[Path], config: DatasetConfig) -> Source:
    held_out = set(map(_identity, validation))
    train = [path for path in train if _identity(path) not in held_out] if held_out else train
    if not train:
        raise Error("dataset.validation_files takes every file, which leaves none to train on")
    return Source(train, validation, config)


def _by_language(pattern: str, config: DatasetConfig) -> list[Path]:
    paths = [Path(pattern.replace("{language}", name)).expanduser().resolve() for name in config.languages]
    if missing := [path for path in paths if not path.is_file()]:
        raise Error(f"dataset: {pattern} stands for {missing[0]}, which is not a file; check it and dataset.languages")
    return paths


def _matches(base: Path, parts: Sequence[str]) -> Iterator[Path]:
    """A glob's matches below `base`. A part that exists is taken as it stands, brackets and all."""
    if not parts:
        yield base
    elif os.path.lexists(base / parts[0]):
        yield from _matches(base / parts[0], parts[1:])
    elif base.is_dir():
        found = glob.glob(parts[0] + os.sep * (len(parts) > 1), root_dir=base, recursive=True)
        found = found or glob.glob(_with_plain_brackets(parts[0]), root_dir=base, recursive=True) * ("[" in parts[0])
        for name in [""] * (parts[0] == "**" and len(parts) > 1) + found:
            if not is_stray(Path(name).name):
                yield from _matches(base / name, parts[1:])


def _with_plain_brackets(pattern: str) -> str:
    return pattern.replace("[", "[[]")


def _expand(pattern: str, key: str, config: DatasetConfig) -> list[Path]:
    """The files that a name, a folder or a glob stands for. A link keeps its own name, which tells the format."""
    path, cache = Path(pattern).expanduser(), cache_folder(config.cache_dir).resolve() / "tokens"
    matches = sorted(_matches(Path(), path.parts), key=lambda match: match.parts)
    if not matches:
        raise Error(f"dataset.{key}: {pattern} does not exist or matches no file")
    found: dict[Path, Path] = {}
    for match in matches:
        if match.is_dir():
            found |= {file: file for file in files_under(match.resolve())}
        else:
            target = match.resolve()
            found.setdefault(target, match.parent.resolve() / match.name if match.is_symlink() else target)
    files = [file for file in found.values() if not file.is_relative_to(cache)]
    if not files:
        raise Error(f"dataset.{key}: {pattern} holds no files")
    return choosing.data_among(files, config)


def _with_preset(config: DatasetConfig) -> DatasetConfig:
    preset = dict(_HUB_PRESETS.get(config.type, {}))
    if config.template or config.text_fields:
        preset.pop("template", None)
    return dataclasses.replace(config, type="hugging_face", **preset)


def _from_hub(config: DatasetConfig) -> Source:
    import huggingface_hub as hub

    repository = _Repository(repo_id=str(config.repo_id), repo_type="dataset", revision=config.revision)
    cache = cache_folder(config.cache_dir) / "hub" if config.cache_dir else None

    def listing() -> list[str]:
        try:
            return hub.list_repo_files(**repository)
        except Exception as error:
            try:
                folder = Path(hub.snapshot_download(**repository, cache_dir=cache, local_files_only=True))
            except Exception:
                raise error from None
            logger.warning("The hub cannot be reached; using the files of %s that are in the cache", config.repo_id)
            return [path.relative_to(folder).as_posix() for path in files_under(folder)]

    def fetch(patterns: Sequence[str]) -> list[Path]:
        names = []
        for pattern in patterns:
            found = [pattern]
            if glob.has_magic(pattern):
                known = sorted(listing())
                found = fnmatch.filter(known, _with_plain_brackets(pattern)) or fnmatch.filter(known, pattern)
            if not found:
                raise Error(f"{config.repo_id} has no file that matches {pattern}; it has {', '.join(listing()[:20])}")
            names += found
        return [hub_file(filename=name, cache_dir=cache, **repository) for name in names]

    with hub_errors(str(config.repo_id)):
        return _split(fetch(config.train_files or ["train.jsonl"]), fetch(config.validation_files), config)
