"""One round of the BDH layer. Training, sampling, scoring, analysis and vision all run what this file says."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from bdh.layer import kernels, parts, roles, sparsity
from bdh.layer.config import LayerConfig
from bdh.layer.context import Context, State, density_samples
from bdh.layer.memory.sequence import over_tokens

Vectors = Float[Array, "B T d"]
Neurons = Float[Array, "H B T N"]

normal_init = nn.initializers.normal(0.02)


class Block(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """One round of the layer. Subclass it, override any method, and name it as `model.block`.

        x = relu(v · encoder)                      a few of each head's neurons fire
        a = memory(x, v)                           they recall the v of earlier tokens that fired alike
        y = relu(LN(a) · encoder_v) ⊙ x            those that this supports go on
        v ← LN(v + LN(Σ_heads y · decoder))

    A subclass may make any Flax submodules. Its dataclass fields are set by `model.block_options`.

    Attributes:
        config: the layer's options.
        heads: H.
        neurons: N, the neurons of a head.
        width: d.

    Example:
        >>> import bdh
        >>> class Gated(bdh.Block):
        ...     @nn.compact
        ...     def update(self, v, state, context):
        ...         update, state = super().update(v, state, context)
        ...         return nn.sigmoid(nn.Dense(self.width)(v)) * update, state
        >>> variables = bdh.BDHLayer(8, block=Gated).init(jax.random.key(0), jnp.ones((1, 5, 8)))
        >>> sorted(variables["params"])
        ['Dense_0', 'decoder', 'encoder', 'encoder_v']
    """

    config: LayerConfig
    heads: int
    neurons: int
    width: int

    def setup(self) -> None:
        self.encoder = roles.matrix(self, "encoder", normal_init, (self.heads, self.width, self.neurons))
        self.encoder_v = roles.matrix(self, "encoder_v", normal_init, (self.heads, self.width, self.neurons))
        self.decoder = roles.matrix(self, "decoder", normal_init, (self.heads, self.neurons, self.width))
        self.memory = parts.make_memory(self.config, self.heads, self.neurons)

    def __call__(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        """v and this round's state, to their next values."""
        update, state = self.update(v, state, context)
        return self.norm(v + self.norm(update)), state

    def update(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        """What the neurons have to add to v. x and y are (H, B, T, N), and a is (H, B, T, d)."""
        multiply = parts.products(self.config)
        x = self.watch("x", self.activation(multiply.to_neurons(v, self.encoder)), context)
        a, state = self.memory(x, v, state, context)  # the only step that looks across tokens
        y = self.watch("y", self.activation(multiply.to_neurons(self.norm(a), self.encoder_v)) * x, context)
        return context.sum_over_shards(multiply.from_neurons(self.dropout(y, context), self.decoder)), state

    def activation(self, drive: Neurons) -> Neurons:
        """ReLU, or what `activation` names."""
        return parts.make_activation(self.config)(drive - self.config.relu_threshold)

    def norm(self, vectors: Float[Array, "... d"]) -> Float[Array, "... d"]:
        """LN, without parameters."""
        return kernels.layer_norm(vectors)

    def dropout(self, y: Neurons, context: Context) -> Neurons:
        """Its draws do not depend on how a batch is split."""
        if context.seeds is None:
            return y
        return kernels.dropout(
            y, context.seeds.tokens[..., None], context.seeds.neurons[:, None, None], self.config.dropout
        )

    def watch(self, name: str, values: Neurons, context: Context) -> Neurons:
        """Lets an `edit` change x or y, shows them to the logs and the analyses, and adds y's sparsity penalty."""
        values = values if context.edit is None else context.edit(name, values)
        if name == "y" and context.train and self.config.sparsity_penalty:
            self.add_loss("sparsity", self.config.sparsity_penalty * sparsity.soft_density(values, context))
        if not self.is_initializing():
            self.sow("activity", name, values)
            self.sow("density", name, (density_samples(values, axis=2) != 0).mean((0, 3), dtype=jnp.float32))
        return values

    def add_loss(self, name: str, value: Float[Array, ""]) -> None:
        """Adds a mean over the rows to the training loss. It is averaged over the rounds, and logged as `name`."""
        if not self.is_initializing():
            self.sow("losses", name, value)

    def initial_state(self) -> PyTree:
        """What a subclass keeps from token to token, for one row. With a first axis for the rows, it is `state.own`."""
        return None

    def recur(
        self, step: Callable[[PyTree, Array], tuple[Array, PyTree]], own: PyTree, inputs: Array, context: Context
    ) -> tuple[Array, PyTree]:
        """Runs `step(own, input) -> (output, own)` along each row. Padding is passed over, and a reset starts anew."""
        return jax.vmap(lambda *row: over_tokens(step, self.initial_state(), *row))(own, inputs, context.tokens)
