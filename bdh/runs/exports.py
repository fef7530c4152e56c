"""A model as one safetensors file: its variables, and in the header its config, vocabulary and code.

A file is opened by unpacking it into a run folder in the cache, so whatever takes a run takes a file.
"""

import base64
import dataclasses
import json
import os
import re
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from bdh.errors import Error, first_line
from bdh.runs import privacy, trust
from bdh.runtime.cache import cache_entry, cache_folder, digest, stamp
from bdh.runtime.download import hub_errors, hub_file
from bdh.runtime.files import is_remote, write_atomically
from bdh.training import checkpoints, stored_code
from bdh.training.lineage import FILE
from bdh.training.run_folder import IMPORTED, Identity, PathLike, RunFolder
from bdh.training.task import Variables

_KEY = "bdh"  # in the header
_FILES = re.compile(r"(config|vocab|classes|data)\.json|code/\w+/[^/\\:]+\.(py|pickle)", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+\.safetensors))?")


def model_files(folder: RunFolder, trust_code: bool) -> dict[str, bytes]:
    """All that a model needs of its run beside the weights. The code is copied, and not run."""
    trust.check_links(folder, ("config.json", "vocab.json", "classes.json", FILE, "code"), "copy", trust_code)
    found = [
        *(folder.path / f"{name}.json" for name in ("config", "vocab", "classes")),
        *stored_code.copies(folder.path),
    ]
    names = {each.relative_to(folder.path).as_posix(): each for each in found if each.exists()}
    files = {name: each.read_bytes() for name, each in names.items() if _FILES.fullmatch(name)}
    return files | {FILE: folder.lineage().to_json().encode()}


def write(folder: RunFolder, variables: Variables, step: int, path: Path, trust_code: bool) -> None:
    public = privacy.public_files(model_files(folder, trust_code), folder.stored_config())
    files = {name: base64.b64encode(content).decode() for name, content in public.items()}
    notes = {"format_version": checkpoints.FORMAT_VERSION, "task": folder.identity().task, "step": step, "files": files}
    flat = {name: np.array(leaf, order="C") for name, leaf in traverse_util.flatten_dict(variables, sep="|").items()}
    write_atomically(path, safetensors.numpy.save(flat, {_KEY: json.dumps(notes)}))


def _unpack(path: Path, draft: Path) -> None:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if _KEY not in (file.metadata() or {}):
                raise Error(
                    f"{path} was not written by bdh export --format=native; for official weights, use bdh import"
                )
            notes = json.loads(file.metadata()[_KEY])
            checkpoints.check_version(notes["format_version"], path)
        flat = safetensors.numpy.load_file(path)
        files = {name: base64.b64decode(text) for name, text in notes["files"].items() if _FILES.fullmatch(name)}
        identity, step = Identity(str(notes["task"]), IMPORTED, 0), int(notes["step"])
        json.loads(files["config.json"])
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(
            f"{path} is neither a run folder nor a whole safetensors file of ours: {first_line(error)}"
        ) from error
    for name, content in {**files, "run.json": json.dumps(dataclasses.asdict(identity)).encode()}.items():
        write_atomically(draft / name, content)
    checkpoints.save_variables(RunFolder(draft).checkpoints, traverse_util.unflatten_dict(flat, sep="|"), step)


def _only_one(names: list[str], place: str) -> str:
    found = sorted(name for name in names if name.endswith(".safetensors"))
    if len(found) != 1:
        raise Error(f"{place} has {len(found)} .safetensors files; name one, as in hf://{place}/model.safetensors")
    return found[0]


def _from_hub(repository: str, file: str | None) -> Path:
    import huggingface_hub

    with hub_errors(repository):
        return hub_file(repository, file or _only_one(huggingface_hub.list_repo_files(repository), repository))


def _locate(source: str) -> Path | None:
    """The file that `source` stands for, or None for a run folder."""
    if source.startswith("hf://"):
        if not (name := _HUB_NAME.fullmatch(source.removeprefix("hf://"))):
            raise Error(f"{source} is not of the form hf://owner/repository or hf://owner/repository/file.safetensors")
        return _from_hub(name["repository"], name["file"])
    path = Path(source).expanduser()
    if is_remote(source) or path.exists():
        return path if path.is_file() else None
    owner = path.parts[0]  # a mistyped folder should not be looked for on the hub
    if not (name := _HUB_NAME.fullmatch(source)) or owner == "runs" or os.path.exists(owner):
        return None
    try:
        return _from_hub(name["repository"], name["file"])
    except Error as error:
        raise Error(f"{source} is not a run folder: it does not exist; and {error}") from error


def open_model(source: PathLike) -> RunFolder:
    """A run folder, a file from `write`, or a hub repository that holds one."""
    if not isinstance(source, str | os.PathLike):
        raise Error(f"this needs a run, or the path of a run folder or an export, not a {type(source).__name__}")
    path = _locate(os.fspath(source))
    if path is None:
        return RunFolder(source)
    family, version = cache_folder() / "models" / digest(path.resolve()), stamp([path.resolve()])
    with cache_entry(family, version, ["run.json", "config.json"]) as draft:
        if draft is not None:
            _unpack(path, draft)
    return RunFolder(family / version)
