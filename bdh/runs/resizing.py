"""Making a run with more neurons than another, or with fewer."""

import dataclasses
import logging
from typing import cast

import numpy as np
from etils import epath

from bdh.analysis import resizing
from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.runs import analyses, configs, exchange, loading
from bdh.runs.exports import open_model
from bdh.runs.origins import lineage_of
from bdh.training.checkpoints import Which
from bdh.training.run_folder import PathLike

logger = logging.getLogger(__name__)

_PRUNING_TOKENS = 20_000


def _with_multiplier(run: PathLike, multiplier: int) -> LanguageConfig:
    config = cast(LanguageConfig, configs.stored(open_model(run)))
    return dataclasses.replace(config, model=dataclasses.replace(config.model, mlp_internal_dim_multiplier=multiplier))


def grow(run: PathLike, workdir: PathLike, multiplier: int, step: Which = "latest") -> epath.Path:
    """Makes a run with more neurons and the same logits, to train on from with `training.init_from`.

    The old neurons keep their places in each head and their frequencies. Each new one is split off an old one.

    Args:
        run: a language run, or its exported file.
        workdir: a new folder.
        multiplier: the new `model.mlp_internal_dim_multiplier`.
        step: "latest", "best", or the step of a checkpoint.

    Returns:
        The new run's folder.

    Example:
        >>> import bdh
        >>> small, large = bdh.load("run"), bdh.load(grow("run", "large", 6))
        >>> large.model.config.neurons, abs(large.score("3 dragons").loss - small.score("3 dragons").loss) < 1e-4
        (48, True)
    """
    folder, lm = exchange.unused_folder(workdir), loading.open_language_run(run, step)
    config, before = _with_multiplier(run, multiplier), lm.model.config.mlp_internal_dim_multiplier
    if multiplier <= before:
        raise Error(f"the multiplier must be above the run's {before}, not {multiplier}")
    exchange.write_run(
        folder, config, resizing.grown(lm, config.model, config.seed), lm.tokenizer, lineage_of(open_model(run))
    )
    return folder.path


def prune(
    run: PathLike, workdir: PathLike, multiplier: int | None = None, text: str | None = None, step: Which = "latest"
) -> epath.Path:
    """Makes a run without the neurons that are silent on a text, which leaves its logits there as they were.

    Every head keeps as many, and their sum stays a multiple of the width. Under RoPE a pair of neurons goes from all
    heads or from none, since they share its frequency.

    Args:
        run: a language run, or its exported file.
        workdir: a new folder.
        multiplier: the new `model.mlp_internal_dim_multiplier`, reached by taking the least active neurons too.
            By default, the least that takes only silent ones.
        text: what the model reads; by default stretches from all over its training split.
        step: "latest", "best", or the step of a checkpoint.

    Returns:
        The new run's folder.

    Example:
        >>> import bdh
        >>> bdh.load(prune("run", "half", multiplier=1, text="3 dragons")).model.config.neurons
        8
    """
    folder, lm = exchange.unused_folder(workdir), loading.open_language_run(run, step)
    resizing.check_resizable(lm, "pruning", "relu", "gelu", "identity")
    model = lm.model.config
    before, size = model.mlp_internal_dim_multiplier, model.n_head * model.scheme.neurons_a_frequency
    if multiplier is not None and not 0 < multiplier < before:
        raise Error(f"the multiplier must be from 1 to below the run's {before}, not {multiplier}")
    text = analyses.default_text(open_model(run), lm, False, _PRUNING_TOKENS, "training")[0] if text is None else text
    activity = resizing.activity(lm, text)
    if multiplier is None:
        needed = size * np.count_nonzero(activity, 1).max()
        fitting = (
            each for each in range(1, before) if each * model.n_embd >= needed and each * model.n_embd % size == 0
        )
        if (multiplier := next(fitting, None)) is None:
            raise Error(
                f"{np.mean(activity == 0):.0%} of the neurons are silent on this text, too few for a smaller model; "
                "give a multiplier to take the least active ones too"
            )
    config = _with_multiplier(run, multiplier)
    kept = np.sort(np.argsort(-activity, kind="stable")[:, : multiplier * model.n_embd // size])
    lost = 1 - np.take_along_axis(activity, kept, 1).sum() / activity.sum()
    logger.info(
        "Keeping %d of %d neurons; the others had %.2g%% of the summed x²",
        *(model.n_embd * np.array([multiplier, before])),
        100 * max(lost, 0),
    )
    exchange.write_run(folder, config, resizing.pruned(lm, kept), lm.tokenizer, lineage_of(open_model(run)))
    return folder.path
