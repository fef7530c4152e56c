"""The saccade model: it never sees the whole image, only the glimpses that it chooses. `types.py` names the axes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, Int, PyTree

from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.saccade import policy
from bdh.vision.saccade.canvas import CanvasDecoder, CanvasMemory
from bdh.vision.saccade.cross_view import CrossView
from bdh.vision.saccade.features import FeatureDecoder, FeatureMemory
from bdh.vision.saccade.policy import ActionInputs
from bdh.vision.saccade.search import SearchingGaze
from bdh.vision.saccade.synapses import GlimpseSynapses, SynapticDecoder
from bdh.vision.saccade.types import Actions, Decoder, GlimpseMemory, Glimpses, State
from bdh.vision.saccade.views import ResizedView, WholeView

View = ResizedView | WholeView | CrossView

_MOST_KEPT = 16  # glimpses; the backward pass of a longer rollout makes each one anew

MEMORIES: Mapping[str, tuple[type[GlimpseMemory], type[Decoder]]] = {
    "canvas": (CanvasMemory, CanvasDecoder),
    "synapses": (GlimpseSynapses, SynapticDecoder),
    "features": (FeatureMemory, FeatureDecoder),
}


class StepInputs(NamedTuple):
    """One glimpse's slice of what the rollout scans over."""

    action_inputs: ActionInputs
    truncate: Bool[Array, ""]  # whether backpropagation through the glimpses stops here
    anchor: Float[Array, "E 3"]  # the fixed gaze


class Outcome(NamedTuple):
    """All that the classifier and the decoder take from each glimpse."""

    summary: Float[Array, "K R d"]
    written: PyTree


class Trajectory(NamedTuple):
    """What happened at each glimpse."""

    actions: Float[Array, "K R E 3"]  # before clamping
    log_prob: Float[Array, "K R"]  # of the detached actions
    glimpses: Float[Array, "K R E P P C"]
    tokens: Float[Array, "K R T d"]  # of the first eye
    seen: Outcome
    blank: Outcome  # had that glimpse shown nothing; compiled away unless a reward needs it


class Saccade(nn.Module):
    """One glimpse of every eye."""

    config: VisionConfig
    train: bool

    @nn.compact
    def __call__(
        self, state: State, step: StepInputs, first: State, views: View, rows: Int[Array, " R"], log_std: Array
    ) -> tuple[State, Trajectory]:
        options, (action_inputs, truncate, anchor) = self.config.mode, step
        if options.backprop_glimpses:
            state = jax.tree.map(lambda leaf: jnp.where(truncate, stop_gradient(leaf), leaf), state)

        actions, log_prob = action_inputs.actions, action_inputs.log_prob
        if log_prob is None:
            mean = self._mean_action(stop_gradient(state) if options.detach_policy_from_recon else state, anchor)
            sampled = mean + stop_gradient(jnp.exp(log_std)) * action_inputs.noise
            actions = jnp.where(action_inputs.forced, actions, sampled)
            log_prob = policy.gaussian_log_prob(actions, mean, log_std).sum((1, 2))
        if options.detach_policy_from_recon or options.gaze != "learned":
            actions = stop_gradient(actions)
        seen = self._take_glimpses(views, optax.scale_gradient(actions, options.gaze_discount))

        memory, state = MEMORIES[options.memory][0](self.config), first if options.wipe_memory else state
        nn.share_scope(self, memory)
        update = memory(state, seen, rows=rows, train=self.train)
        nothing = seen._replace(pixels=jnp.zeros_like(seen.pixels))
        blank = stop_gradient(memory(*stop_gradient((state, nothing)), rows=rows, train=False))
        if options.summary_rate < 1:
            blend = state.summary * (1 - options.summary_rate)
            update, blank = (
                each._replace(summary=blend + options.summary_rate * each.summary) for each in (update, blank)
            )
        outcomes = (Outcome(each.summary.mean(1), each.written) for each in (update, blank))
        after = State(update.summary, actions, update.memory)
        return after, Trajectory(actions, log_prob, seen.pixels, update.tokens[:, 0], *outcomes)

    @nn.nowrap
    def _mean_action(self, state: State, anchor: Array) -> Actions:
        if self.config.mode.anchored_gaze:
            return policy.AnchoredPolicy(name="policy")(state, anchor)
        kind = policy.PointingPolicy if self.config.mode.memory == "canvas" else policy.RelativePolicy
        return kind(name="policy")(state)

    @nn.nowrap
    def _take_glimpses(self, views: View, actions: Actions) -> Glimpses:
        """All rollouts and eyes of an image gather from its one copy."""

        def look(actions: Array, *eye: int) -> list[Array]:
            sample = jax.vmap(jax.vmap(lambda view, action: view.glimpse(*eye, action, self.config), (None, 0)))
            by_image = sample(views, actions.reshape(len(views[0]), -1, 3))
            return [leaf.reshape(*actions.shape[:-1], *leaf.shape[2:]) for leaf in by_image]

        if not isinstance(views, CrossView):
            return Glimpses(*look(actions), actions)  # type: ignore[call-arg]
        by_eye = [look(actions[:, eye], eye) for eye in range(actions.shape[1])]
        return Glimpses(*(jnp.stack(leaves, 1) for leaves in zip(*by_eye, strict=True)), actions)  # type: ignore[call-arg]


class RecurrentAttention(nn.Module):
    """Rolls the eyes out over B views, or normalized images (B, S, S, C). `action_inputs` sets R and K."""

    config: VisionConfig

    @nn.compact
    def __call__(
        self, images: View | Array, action_inputs: ActionInputs, *, train: bool = False, rows: Array | None = None
    ) -> tuple[Trajectory, Array]:
        """The trajectory, and the entropy of one eye's action."""
        options, (glimpses, rollouts, eyes, _) = self.config.mode, action_inputs.noise.shape
        if not isinstance(images, View):
            images = jax.vmap(
                lambda image: ResizedView.of(augment.denormalize(image, self.config.augment), self.config)
            )(images)
        group = rollouts // len(images[0])
        rows = ((jnp.arange(len(images[0])) if rows is None else rows)[:, None] * group + jnp.arange(group)).ravel()

        # Learned slowly: noise always costs reward, and a policy that sheds it early stops exploring.
        log_std = math.log(options.gaze_noise) + 0.2 * self.param("noise", nn.initializers.zeros, (3,))
        log_std = log_std if options.learn_gaze_noise else stop_gradient(log_std)
        entropy = jnp.sum(log_std + 0.5 * math.log(2 * math.pi * math.e))
        if options.gaze == "search":
            overviews = jax.vmap(lambda view: view.overview(self.config, options.overview_size))(images)
            actions, log_prob, entropy = SearchingGaze(self.config, name="search")(
                augment.normalize(overviews, self.config.augment),
                jax.vmap(lambda view: view.sides())(images),
                action_inputs,
                explore=train,
            )
            action_inputs = action_inputs._replace(actions=actions, log_prob=log_prob)

        summary = self.param("first_summary", nn.initializers.normal(1.0), (eyes, self.config.vision.embed_dim))
        first = State(
            summary=jnp.broadcast_to(summary, (rollouts, *summary.shape)),
            actions=jnp.broadcast_to(policy.fixed_actions(1, eyes)[0], (rollouts, eyes, 3)),
            memory=MEMORIES[options.memory][0](self.config, parent=None).empty(rollouts, glimpses),
        )
        truncations = np.arange(glimpses) % (options.backprop_glimpses or glimpses) == 0
        truncations[0] = False  # the first summary is a parameter

        scan = nn.scan(
            nn.remat(Saccade, prevent_cse=False) if train and glimpses > _MOST_KEPT else Saccade,
            variable_broadcast=["params", "edits"],
            variable_axes={"losses": 0, "activity": 0},
            split_rngs={"params": False, "dropout": True},
            in_axes=(0, *[nn.broadcast] * 4),
        )
        anchors = jnp.asarray(policy.planned_actions(self.config, glimpses))
        by_glimpse = StepInputs(action_inputs, jnp.asarray(truncations), anchors)
        _, trajectory = scan(self.config, train, name="saccade")(first, by_glimpse, first, images, rows, log_std)
        return trajectory, entropy
