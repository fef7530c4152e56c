"""Importing official weights as a run, and exporting a run."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import jax

from bdh.config.options import to_dict
from bdh.errors import Error
from bdh.language import hub_folder, tokenizers
from bdh.language.config import LanguageConfig
from bdh.language.official import from_official, to_official
from bdh.language.text.corpus import vocabulary_path
from bdh.language.trained import LanguageModel
from bdh.language.weight_files import read_weights, write_weights
from bdh.layer import stock
from bdh.runs import configs, exports, loading, privacy, trust
from bdh.runs.saving import unused_folder
from bdh.runtime import process
from bdh.runtime.files import replacing, write_atomically
from bdh.training import checkpoints
from bdh.training.checkpoints import Which
from bdh.training.lineage import FILE, Lineage
from bdh.training.run_folder import IMPORTED, Identity, PathLike, RunFolder
from bdh.training.task import Variables

logger = logging.getLogger(__name__)

_FROM_WEIGHTS = ("vocab_size", "n_layer", "n_embd", "n_head", "mlp_internal_dim_multiplier")


def write_run(
    folder: RunFolder, config: LanguageConfig, variables: Variables, tokenizer: tokenizers.Tokenizer, lineage: Lineage
) -> None:
    """Makes a run at step 0 from weights that were not trained in it."""
    folder.check(config)
    with folder.claimed():
        files = {"vocab.json": tokenizer.to_json(), FILE: lineage.to_json()}
        folder.describe(config, Identity("language", IMPORTED, 0), files)
        folder.rewind(0)
        checkpoints.save_variables(folder.checkpoints, variables)


def import_weights(file: PathLike, n_layer: int | None, workdir: PathLike, sources: Sequence[Any] = ()) -> RunFolder:
    """Makes a run at step 0. `sources` may name the dataset to evaluate on, or a tokenizer."""
    folder, path = unused_folder(workdir), Path(file).expanduser()
    early = configs.compose(sources, "language")
    with process.placed(early.runtime, process.start(early.runtime)):
        tensors, notes = read_weights(path)
        if n_layer is None and not notes.get("n_layer", "").isdecimal():
            raise Error(f"{path} does not record its number of layers; give --n_layer (the official default is 6)")
        try:
            model, variables = from_official(tensors, int(notes["n_layer"]) if n_layer is None else n_layer)
        except Error as error:
            raise Error(f"{path}: {error}") from error

        stored = tokenizers.parse_tokenizer(notes["vocab"], path) if "vocab" in notes else None
        defaults = {"model": to_dict(model.config), "training.block_size": 512}
        defaults["dataset.tokenizer"] = json.loads(notes.get("tokenizer", '{"type": "byte"}')) | {"vocab_path": None}
        config = cast(LanguageConfig, configs.compose([defaults, *sources], "language"))
        for key in _FROM_WEIGHTS:
            if getattr(config.model, key) != getattr(model.config, key):
                raise Error(f"the config sets model.{key}, but these weights make it {getattr(model.config, key)}")
        if config.model.type != "bdh":
            raise Error(f"the config sets {config.model.stated('type')}, but these weights are BDH's")
        stock.refuse(config.model, "official weights")
        write_run(folder, config, variables, stored or _configured_tokenizer(config, path), Lineage(complete=False))
        trust.remember(config)
    return folder


def _configured_tokenizer(config: LanguageConfig, path: Path) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.make_tokenizer(config.dataset.tokenizer, vocabulary_path(config.dataset))
    size = config.model.vocab_size or 0
    fits = size <= 259 if config.dataset.tokenizer.type == "byte" else not getattr(tokenizer, "is_empty", False)
    if tokenizer is None or not fits or tokenizer.vocab_size > size:
        raise Error(
            f"{path} has {size} tokens, which the {config.dataset.tokenizer.type} tokenizer does not match; name its "
            "own with --config.dataset.tokenizer.type, and .vocab_path or .name"
        )
    return tokenizer


def export_weights(
    workdir: PathLike,
    which: Which,
    output: PathLike,
    format: str = "official",
    *,
    raw: bool = False,
    trust_code: bool = False,
) -> Path:
    """Writes safetensors, whole or under the official names, or a folder for transformers."""
    path = Path(output).expanduser()
    if format not in ("official", "native", "transformers"):
        raise Error(f"--format must be official, native or transformers, not {format!r}")
    if format == "transformers":
        if path.suffix.lower() == ".safetensors" or path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise Error(f"--format=transformers needs a new or empty folder as --output, not {path}")
    elif path.suffix.lower() != ".safetensors":
        raise Error(f"--output must end in .safetensors, not {path.name}")
    folder = exports.open_model(workdir)
    folder.identity()
    if format == "native":
        with replacing(path) as draft:
            exports.write(folder, *checkpoints.load_variables(folder.checkpoints, which, raw), draft, trust_code)
        return path
    trained = loading.open_language_run(folder.path, which, raw=raw, trust_code=trust_code)
    if format == "official":
        with replacing(path) as draft:
            _write_official(folder, trained, draft)
        return path
    lines = (line for line in folder.history() if (line["split"], line["step"]) == ("valid", trained.step) and not raw)
    with _suggesting("--format=native writes any model, for bdh.load."):
        files = hub_folder.files(trained, next(lines, None))
    for name, content in files.items():
        write_atomically(path / name, content)
    return path


@contextlib.contextmanager
def _suggesting(cure: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{error}\n{cure}") from error


def _write_official(folder: RunFolder, trained: LanguageModel, path: Path) -> None:
    options = trained.model.config
    with _suggesting("--format=transformers serves more, for PyTorch, and --format=native any model, for bdh.load."):
        tensors = to_official(trained.model, jax.device_get(trained.variables))
    tokenizer = privacy.public_config(folder.stored_config())["dataset"]["tokenizer"]
    notes = {"n_layer": str(options.n_layer), "tokenizer": json.dumps(tokenizer), "vocab": trained.tokenizer.to_json()}
    write_weights(path, tensors, notes)
    if tokenizer["type"] != "byte":
        logger.info("The official scripts read bytes; this model needs the ids of its vocab.json instead")
