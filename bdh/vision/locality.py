"""Local heads: attention that fades with a patch's distance from a learned offset.

The layer's scores are products of non-negative neurons, so each patch reads nearly the mean of the whole image, and
nothing in it knows a neighbour from a distant patch. This does for a grid what decay and shifted keys do for text. The
form is that of Cordonnier et al. (arXiv 1911.03584).
"""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

_FLOOR = -30.0  # keeps exp away from denormal numbers
_PACE = 4.0  # these few numbers have further to go than weights, at the same learning rate


class LocalBias(nn.Module):
    """bias_h(i, j) = −‖p_j − p_i − offset_h‖² / width_h², in patches. The offsets start on a ring."""

    heads: int
    local_heads: int  # the first ones

    @nn.compact
    def __call__(self, height: int, width: int, others: int) -> Float[Array, "H T T"]:
        """`others` tokens follow the grid's. They read all alike, and together weigh as much as one neighbour."""
        angles = 2 * np.pi * (np.arange(self.local_heads) + 0.5) / self.local_heads
        ring = np.stack([np.sin(angles), np.cos(angles)], -1) * (self.local_heads > 1)
        offsets = ring + _PACE * self.param("offsets", nn.initializers.zeros, (self.local_heads, 2))
        widths = jnp.exp(_PACE * self.param("log_widths", nn.initializers.zeros, (self.local_heads,)))

        def along(axis: int, length: int) -> Float[Array, "L i j"]:
            steps = np.arange(length) - np.arange(length)[:, None]
            return -jnp.square((steps - offsets[:, axis, None, None]) / widths[:, None, None])

        grid = along(0, height)[:, :, None, :, None] + along(1, width)[:, None, :, None, :]
        grid = jnp.maximum(grid, _FLOOR).reshape(self.local_heads, height * width, height * width)
        grid = jnp.pad(grid, [(0, 0), (0, 0), (0, others)], constant_values=-math.log(max(others, 1)))
        return jnp.pad(grid, [(0, self.heads - self.local_heads), (0, others), (0, 0)])
