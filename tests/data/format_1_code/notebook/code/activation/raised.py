POWER = 2
import jax


def raised(drive):
    return jax.nn.relu(drive) ** POWER
