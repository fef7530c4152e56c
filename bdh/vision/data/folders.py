"""Which images of a folder train, which validate, and of what class each is."""

import logging
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from bdh.errors import Error
from bdh.runtime.listing import TEST, TRAIN, files_under, is_stray, split_named
from bdh.vision.data import decoding
from bdh.vision.data.config import ImagesConfig

logger = logging.getLogger(__name__)

_MANY_SKIPPED = 0.1


class Split(NamedTuple):
    name: str  # where it is
    files: list[Path]
    classes: list[str]  # each file's, or "" for a file outside any class folder


def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_stray(entry.name))


def _rank(folder: Path, loosely: bool = False) -> int | None:
    return split_named(folder.name, loosely)


def _class_name(folder: str) -> str:
    return unicodedata.normalize("NFC", folder)  # macOS spells accents in another way than Linux does


def _unwrapped(folder: Path, classes: Collection[str] = ()) -> Path:
    """Inside a lone folder that holds folders, such as unpacking an archive leaves."""
    for _ in range(8):  # a link may lead in a circle
        inside = subfolders(folder)
        if len(inside) != 1 or _class_name(inside[0].name) in classes or not subfolders(inside[0]):
            break
        if any(entry.suffix.lower() in decoding.extensions() for each in (folder, *inside) for entry in each.iterdir()):
            break
        folder = inside[0]
    return folder


def _listed(folder: Path, without: Collection[Path] = ()) -> Split:
    known, depth, left_out = decoding.extensions(), len(folder.parts), {each.name for each in without}
    found = [file for file in files_under(folder) if file.parts[depth] not in left_out]
    names = {file: _class_name(file.parts[depth]) if len(file.parts) > depth + 1 else "" for file in found}
    files = [file for file in found if file.suffix.lower() in known]
    others = [file for file in found if file.suffix.lower() not in known]
    hint = ". HEIC photos need an extra, as in pip install '.[heic]'"
    hint *= any(file.suffix.lower() in decoding.HEIC for file in others)
    if not files:
        raise Error(f"{folder} holds no images; the known extensions are {' '.join(sorted(known))}{hint}")
    classes = [names[file] for file in files]
    if lost := sorted(set(names.values()) - {"", *classes}):
        logger.warning("%s has no image in %s, which so is no class%s", folder, ", ".join(lost[:10]), hint)
    if others:
        level = logging.WARNING if hint or len(others) > _MANY_SKIPPED * len(found) else logging.INFO
        logger.log(
            level, "Ignoring %d of %d files that are no images, such as %s%s", len(others), len(found), others[0], hint
        )
    if "" in classes and any(classes):
        raise Error(f"{files[classes.index('')]} lies beside class folders; move it into one, or out of {folder}")
    return Split(str(folder), files, classes)


def _as_trained(held_out: Split, train: Split) -> Split | None:
    """With its classes spelled as in training; None if it has no labels that training knows."""
    known = set(train.classes) - {""}
    spelled = {name.casefold(): name for name in sorted(known)}
    classes = [name if name in known else spelled.get(name.casefold(), name) for name in held_out.classes]
    if known and not known & set(classes):
        return None
    if known and (unknown := sorted(set(classes) - known)):
        raise Error(
            f"{held_out.name} has classes that training lacks: {', '.join(unknown[:10])}; "
            f"its folders must be named as those of {train.name}"
        )
    return held_out._replace(classes=classes)


def _split_folders(root: Path) -> dict[Path, int | None] | None:
    """Each subfolder's rank, or None if they are classes."""
    inside = {folder: {each.name for each in subfolders(folder)} for folder in subfolders(root)}
    exact, loose = ({folder: _rank(folder, loosely) for folder in inside} for loosely in (False, True))
    trains = [folder for folder in inside if loose[folder] == TRAIN]
    alike = len(inside) > 1 and len(set.intersection(*inside.values())) > 1
    if trains and (None not in loose.values() or alike):
        return loose
    if any(exact[folder] == TRAIN and (len(inside[folder]) > 1 or any(exact.values())) for folder in trains):
        return loose
    if alike:
        raise Error(
            f"the folders in {root} hold the same class folders, so they look like splits, but none is named train; "
            "set dataset.train_dir and dataset.val_dir, or dataset.train_dir=. if they are classes"
        )
    return None


def _beside_classes(root: Path) -> list[Path]:
    """The held-out folders among class folders. A class may itself be called valid or test, as in valid/, invalid/."""
    inside = subfolders(root)
    plain = [folder for folder in inside if not _rank(folder)]

    def is_split(folder: Path) -> bool:
        return bool(subfolders(folder)) or (len(plain) != 1 and folder.name.lower() not in ("valid", "dev", "eval"))

    found = sorted(
        (folder for folder in inside if _rank(folder) and is_split(folder)), key=lambda each: _rank(each) or 0
    )
    return found if plain or any(entry.suffix.lower() in decoding.extensions() for entry in root.iterdir()) else []


def _splits_within_classes(root: Path, allowed: Sequence[int]) -> tuple[Split, Split | None] | None:
    """For cat/train, cat/val, dog/train, …"""
    ranks = [{_rank(each) for each in subfolders(folder)} for folder in subfolders(root)]
    if not ranks or any(None in each or TRAIN not in each or len(each) < 2 for each in ranks):
        return None
    whole, depth = _listed(root), len(root.parts) + 1
    found = [_rank(Path(file.parts[depth])) if len(file.parts) > depth + 1 else TRAIN for file in whole.files]

    def split(rank: int) -> Split:
        chosen = [index for index, own in enumerate(found) if own == rank]
        return Split(
            f"{root}/*/{whole.files[chosen[0]].parts[depth]}",
            [whole.files[i] for i in chosen],
            [whole.classes[i] for i in chosen],
        )

    held_out = next((split(rank) for rank in allowed if rank in found), None)
    return (split(TRAIN), held_out) if any(found) and TRAIN in found else None


def _chosen(root: Path, key: str, name: str) -> Path:
    if not (folder := (root / Path(name).expanduser()).resolve()).is_dir():
        raise Error(f"dataset.{key}: {folder} is not a folder; give its name within dataset.path")
    return folder


def splits(root: Path, config: ImagesConfig) -> tuple[Split, Split | None]:
    """The training images, and those that validate if a folder has them."""
    train_dir, val_dir, first_rules = config.train_dir, config.val_dir, config.lineage.rules == 1
    allowed = range(TRAIN + 1, TEST + first_rules)
    beside: list[Path] = []
    if train_dir:
        train_folder = _chosen(root, "train_dir", train_dir)
        siblings = [] if first_rules or train_folder == root else subfolders(train_folder.parent)
        candidates = [each for each in siblings if each != train_folder and _rank(each, loosely=True)]
        candidates.sort(key=lambda each: _rank(each, loosely=True) or 0)
    else:
        root = root if val_dir else _unwrapped(root)
        if not val_dir and (both := _splits_within_classes(root, allowed)):
            return both
        ranks = _split_folders(root) or {root: TRAIN}
        ordered = sorted(ranks, key=lambda each: (ranks[each] is None, ranks[each], _rank(each) is None))
        beside = _beside_classes(root) if root in ranks and not first_rules else []
        train_folder, candidates = _unwrapped(ordered[0]), beside or ordered[1:]
    if val_dir:
        val_folder = _chosen(root, "val_dir", val_dir)
        overlap = train_folder.is_relative_to(val_folder) or val_folder.is_relative_to(train_folder)
        if (same := bool(train_dir) and train_folder == val_folder) and not first_rules:
            logger.info("%s is named for both splits, so part of it validates", val_folder)
            return _listed(train_folder, beside), None
        if overlap and not same and val_folder not in beside:
            raise Error(
                f"{train_folder} would train and {val_folder} validate, but they overlap; set dataset.train_dir"
            )
        train = _listed(train_folder, beside)
        if (held_out := _as_trained(_listed(val_folder), train)) is None:
            raise Error(f"dataset.val_dir: {val_folder} has none of the class folders of {train_folder}")
        return train, held_out

    train, held_out = _listed(train_folder, beside), None
    for folder in candidates:
        rank = _rank(folder, loosely=True)
        if rank == TEST and TEST not in allowed:
            logger.info("Leaving out the test split, which bdh evaluate scores when you name it: %s", folder)
        elif held_out or rank not in allowed or not files_under(folder):
            logger.warning("%s is not used; dataset.train_dir and dataset.val_dir choose the splits", folder)
        elif (held_out := _as_trained(_listed(_unwrapped(folder, set(train.classes))), train)) is None:
            logger.warning("%s has no labels in folders named as the classes, so it does not validate", folder)
    return train, held_out
