"""The task that `task.type` names."""

import functools
from collections.abc import Callable
from typing import Any, cast

from bdh.config import code
from bdh.config.layers import ignored
from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.language.task import NextTokenTask
from bdh.logs import log
from bdh.runs import configs
from bdh.runs.kinds import rows_for
from bdh.training.config import RunConfig
from bdh.training.run_folder import RunFolder
from bdh.training.task import Task

KEY = "task.type"


def settled(config: RunConfig, has_task: bool = False) -> RunConfig:
    """With its `task.type` loaded. For a task that is given as an object, that key is an option like any other."""
    name = config.task.get("type")
    if name is None or isinstance(name, code.Reference | code.Inert) or callable(name):
        for key, value in () if has_task or name else config.task.items():
            log(ignored(f"task.{key}", value, f"{KEY} names no task"))
        return config
    if has_task:
        return config.replaced(KEY, code.Inert(name)) if isinstance(name, str) else config
    if not (isinstance(name, str) and all(code.split(name))):
        raise Error(f"{KEY} must be file.py:Name or package.module:Name, not {name!r}")
    return config.replaced(KEY, code.load(name, KEY))


def named(config: RunConfig) -> Callable[..., object] | None:
    chosen = code.value_of(config.task.get("type"))  # type: ignore[arg-type]
    return chosen if callable(chosen) else None


def is_custom(config: RunConfig) -> bool:
    """Whether it names a task that is no subclass of the language task."""
    chosen = named(config)
    return chosen is not None and NextTokenTask not in getattr(chosen, "__mro__", ())


def bound(config: RunConfig, prepared: object = None) -> Callable[[], object]:
    """A call with the config, if the task takes one, and with those keys of the `task` table that it names.

    A subclass of `bdh.LanguageTask` finds its data `prepared`, since only the caller knows what weights they meet.
    """
    chosen, whole = named(config), configs.as_config_dict(config)
    assert chosen is not None
    vars(whole)["_prepared"] = prepared
    options, names = {key: value for key, value in config.task.items() if key != "type"}, code.parameters(chosen)
    first = [] if not names or names[0] in options or not code.needs(chosen, names[0]) else [whole]
    offered = {} if first else {"config": whole}
    if first or "config" in names:
        options = {key: value for key, value in options.items() if key in names}
    return code.with_options(functools.partial(chosen, *first), offered, options, KEY, "task")


def make(config: RunConfig, prepared: object = None) -> Task:
    if not isinstance(task := bound(config, prepared)(), Task):
        raise Error(f"{KEY} must name a subclass of bdh.Task, but it gives a {type(task).__name__}")
    return task


def language_task(config: Any, origin: RunFolder | None, grow: bool = True) -> NextTokenTask:
    """The named subclass of the language task, on data that suit the weights of `origin`."""
    if not isinstance(config, LanguageConfig):
        raise Error(f"{KEY} names a language task, but this is a {config.kind} config")
    return cast(NextTokenTask, make(config, (config, rows_for(config, origin, grow))))
