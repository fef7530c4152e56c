"""The language task, for users to subclass."""

from typing import Any, cast

from bdh.language import task
from bdh.language.config import LanguageConfig
from bdh.runs import configs, origins
from bdh.runs.kinds import rows_for
from bdh.training import stored_code


class LanguageTask(task.NextTokenTask):
    """Next-token prediction, as `bdh.train` runs it. Subclass it to change the loss, the metrics or the batches.

    Such a run is still a language run: it loads, samples, scores and is analysed without the subclass. A batch has
    `tokens` and `targets` (B, T), and may have the flags `mask` (false on padding), `reset` and `answers`.

    Args:
        config: the one that `bdh.train` is given.
        trust_code: as in `bdh.train`.

    Attributes:
        config: the checked options, with a table as an attribute, as in `config.task["weight"]`.
        model: the Flax module.

    Example:
        >>> import bdh, dataclasses
        >>> class Sparse(bdh.LanguageTask):
        ...     def loss(self, variables, batch, context):
        ...         outputs = super().loss(variables, batch, context)
        ...         if not context.train:
        ...             return outputs
        ...         _, _, activity = self.model.apply(variables, batch["tokens"], method="inspect")
        ...         return dataclasses.replace(outputs, loss=outputs.loss + 0.1 * activity.x.mean())
        >>> config = bdh.load_config("run/config.json")
        >>> run = bdh.train(config, "sparse", task=Sparse(config))  # doctest: +ELLIPSIS
        <BLANKLINE>
        ...
        >>> len(bdh.load("sparse").score("3 dragons").losses)
        8
    """

    def __init__(self, config: Any, *, trust_code: bool = False) -> None:
        if prepared := getattr(config, "__dict__", {}).get("_prepared"):  # for a subclass that `task.type` names
            super().__init__(*prepared)
            return
        checked = configs.compose([config], "language", trust_code=trust_code)
        options = stored_code.with_references(cast(LanguageConfig, checked))
        super().__init__(options, rows_for(options, origins.parent_of(options)))
