"""The Dragon Hatchling (BDH) architecture in JAX.

The names in `__all__`, which `__init__.pyi` lists, are the public surface; every module path behind them is private.
They load on first use, so `import bdh` is quick and starts no JAX backend.
"""

import lazy_loader

from bdh import isolation

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = isolation.importing()(_load)
