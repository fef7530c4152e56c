"""Whether a layer is the paper's, as the package came with it.

Shortcuts, neuron sharding, merging and the official format rely on the layer's form, so they serve only the parts that
they name. An edit to the layer's source counts as another part.
"""

import functools
import hashlib
import re
from pathlib import Path

from bdh.config.options import fields
from bdh.errors import Error
from bdh.layer.block import Block
from bdh.layer.config import LayerConfig

Allowed = dict[str, tuple[object, ...] | None]  # for each option, its values; None for any

# Of the code in these files. After an edit that leaves what they compute as it is, the failing test gives the new one.
DIGEST, FILES = "edd0e4bb3223c317", ("block.py", "kernels.py", "products.py", "memory/hebbian.py")
_PARTS = ("block", "memory", "decay", "activation", "share_weights", "shifted_heads")
_METHODS = {name: method for name, method in vars(Block).items() if callable(method)}


@functools.cache
def source_digest() -> str:
    source = "\n".join(Path(__file__).parent.joinpath(name).read_text("utf-8") for name in FILES)
    code = re.sub(r'""".*?"""|#[^\n]*', "", source, flags=re.DOTALL)
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, code.splitlines()))).encode()).hexdigest()[:16]


def is_edited() -> bool:
    return source_digest() != DIGEST or any(vars(Block).get(name) is not each for name, each in _METHODS.items())


def has_stock_block(config: LayerConfig) -> bool:
    return not (config.own_block or is_edited())


def departures(config: LayerConfig, **allowed: tuple[object, ...] | None) -> list[str]:
    """The parts, as "key=value", that are not the paper's and not among the `allowed`. None allows any."""
    stock = {name: (fields(LayerConfig)[name].default,) for name in _PARTS} | allowed
    others = [config.stated(name) for name, values in stock.items() if values and getattr(config, name) not in values]
    return others + ["an edited bdh.Block (see layer/stock.py)"] * is_edited()


def refuse(config: LayerConfig, what: str, **allowed: tuple[object, ...] | None) -> None:
    """Raises if `what`, which serves the paper's layer and the `allowed` parts, cannot serve this one."""
    if others := departures(config, **allowed):
        raise Error(f"{what} cannot serve {' or '.join(others)}")
