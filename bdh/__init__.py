"""The Dragon Hatchling (BDH) architecture in JAX.

The names in `__all__` are the public surface; every module path behind them is private. They load
on first use, so `import bdh` is quick and starts no JAX backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

from bdh import isolation

if TYPE_CHECKING:
    from bdh import analysis, testing
    from bdh.api.analyses import analyze, merge
    from bdh.api.comparing import compare
    from bdh.api.configs import load_config
    from bdh.api.harness import harness_model
    from bdh.api.language_task import LanguageTask
    from bdh.api.resizing import grow, prune
    from bdh.api.runs import evaluate, load, train
    from bdh.api.sweeps import sweep
    from bdh.core.layer import BDHLayer
    from bdh.core.memory.base import Memory
    from bdh.core.roles import param
    from bdh.errors import Error
    from bdh.language.model import BDH, BDHConfig
    from bdh.language.official import from_official
    from bdh.training.events import Sink
    from bdh.training.gdpo import GDPOConfig, gdpo_advantages, gdpo_loss
    from bdh.training.optimizer import make_optimizer, make_schedule
    from bdh.training.task import Context, Outputs, Task
    from bdh.vision.saccade.foveation import glimpse
    from bdh.vision.saccade.pyramid import build_pyramid

_HOMES = {
    "api.analyses": ["analyze", "merge"],
    "api.comparing": ["compare"],
    "api.configs": ["load_config"],
    "api.harness": ["harness_model"],
    "api.language_task": ["LanguageTask"],
    "api.resizing": ["grow", "prune"],
    "api.runs": ["evaluate", "load", "train"],
    "api.sweeps": ["sweep"],
    "core.layer": ["BDHLayer"],
    "core.memory.base": ["Memory"],
    "core.roles": ["param"],
    "errors": ["Error"],
    "language.model": ["BDH", "BDHConfig"],
    "language.official": ["from_official"],
    "training.events": ["Sink"],
    "training.gdpo": ["GDPOConfig", "gdpo_advantages", "gdpo_loss"],
    "training.optimizer": ["make_optimizer", "make_schedule"],
    "training.task": ["Context", "Outputs", "Task"],
    "vision.saccade.foveation": ["glimpse"],
    "vision.saccade.pyramid": ["build_pyramid"],
}

__all__ = [
    "BDH",
    "BDHConfig",
    "BDHLayer",
    "Context",
    "Error",
    "GDPOConfig",
    "LanguageTask",
    "Memory",
    "Outputs",
    "Sink",
    "Task",
    "analysis",
    "analyze",
    "build_pyramid",
    "compare",
    "evaluate",
    "from_official",
    "gdpo_advantages",
    "gdpo_loss",
    "glimpse",
    "grow",
    "harness_model",
    "load",
    "load_config",
    "make_optimizer",
    "make_schedule",
    "merge",
    "param",
    "prune",
    "sweep",
    "testing",
    "train",
]


def __getattr__(name: str) -> Any:
    with isolation.importing():
        if name in ("analysis", "testing"):
            return importlib.import_module(f"bdh.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"bdh.{module}"), name)
    raise AttributeError(f"module 'bdh' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
