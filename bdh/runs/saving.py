"""Writing weights that were not trained where they are written."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
from etils import epath

from bdh.errors import Error
from bdh.runs import exports, loading
from bdh.runtime.files import replacing, write_atomically
from bdh.training import checkpoints
from bdh.training.run_folder import IMPORTED, PathLike, RunFolder


def unused_folder(workdir: PathLike) -> RunFolder:
    """One without any run, since even a run whose checkpoints are gone has results to lose."""
    folder = RunFolder(workdir)
    folder.check_place()
    if folder.has_checkpoint() or next(folder.history(), None):
        raise Error(f"{folder.path} already holds a run; choose a new --workdir")
    return folder


def save(model: Any, path: PathLike) -> epath.Path:
    """Writes a loaded model with the weights that it has now, for `bdh.load`, the commands and `training.init_from`.

    Args:
        model: from `bdh.load`. To change its weights, assign to its `variables`.
        path: a new run folder, or a .safetensors file.

    Returns:
        That path.

    Example:
        >>> import bdh
        >>> lm = bdh.load("run")
        >>> lm.variables["params"]["lm_head"] *= 0
        >>> bool(bdh.load(save(lm, "blank.safetensors")).variables["params"]["lm_head"].any())
        False
    """
    origin, variables = loading.origin_of(model)
    variables = jax.device_get(variables)
    if (file := Path(path).expanduser()).suffix.lower() == ".safetensors":
        with replacing(file) as draft:
            exports.write(origin.folder, variables, model.step, draft, origin.trust_code)
        return epath.Path(file)
    folder = unused_folder(path)
    with folder.claimed():
        folder.identify(dataclasses.replace(origin.folder.identity(), data=IMPORTED, total_steps=0))
        for name, content in exports.model_files(origin.folder, origin.trust_code).items():
            write_atomically(folder.path / name, content)
        checkpoints.save_variables(folder.checkpoints, variables, model.step)
    return folder.path
