"""Checking the classes and functions that a config names as parts of the user's own."""

import dataclasses

import flax.linen as nn
import jax

from bdh.config.code import value_of
from bdh.errors import Error, first_line
from bdh.layer.block import Block
from bdh.layer.config import LayerConfig
from bdh.layer.memory.base import Memory


def check_own_parts(config: LayerConfig) -> None:
    if config.own_block:
        _check_subclass(config, "block", Block)
    if config.own_memory:
        rule = _check_subclass(config, "memory", Memory)
        if missing := [name for name in ("initial_state", "step") if getattr(rule, name) is getattr(Memory, name)]:
            raise Error(f"{config.prefix}memory: {rule.__name__} must define {' and '.join(missing)}")
    if callable(activation := value_of(config.activation)):
        drive = jax.ShapeDtypeStruct((3, config.neurons), "float32")
        try:
            result = jax.eval_shape(lambda drive: activation(drive), drive)
        except Exception as error:
            raise Error(f"{config.stated('activation')} fails on an array: {first_line(error)}") from error
        if getattr(result, "shape", None) != drive.shape:
            raise Error(f"{config.stated('activation')} must return an array of the shape that it is given")


def _check_subclass(config: LayerConfig, part: str, base: type[nn.Module]) -> type:
    """Refuses what is no subclass, and options that it lacks or needs."""
    chosen, options, key = value_of(getattr(config, part)), getattr(config, f"{part}_options"), config.prefix + part
    if isinstance(chosen, base):
        raise Error(f"{key} takes the class {type(chosen).__name__} itself, not an instance of it")
    if not (isinstance(chosen, type) and issubclass(chosen, base)):
        raise Error(f"{key} must be a subclass of bdh.{base.__name__}, not {chosen!r}")
    fields = (field for field in dataclasses.fields(chosen) if field.init)
    own = {field.name: field for field in fields if field.name not in base.__dataclass_fields__}
    for name in options.keys() - own.keys():
        raise Error(f"{key}_options.{name} is no field of {chosen.__name__}; it has {', '.join(own) or 'none'}")
    for name, field in own.items():
        if name not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise Error(f"{chosen.__name__} needs {key}_options.{name}")
    return chosen
