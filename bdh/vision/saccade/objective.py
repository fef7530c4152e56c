"""The saccade model's loss: reconstruction, classification, LeJEPA and the policy's, each with its weight."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, Int, UInt32

from bdh.training import gdpo
from bdh.training.task import Context
from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.encoder import Mode, Projection, Rollout
from bdh.vision.objectives.losses import cosine_distance, lejepa_loss
from bdh.vision.saccade.cross_view import CrossView
from bdh.vision.saccade.model import Outcome, Trajectory, View
from bdh.vision.saccade.policy import ActionInputs, draw_action_inputs
from bdh.vision.saccade.readout import SaccadeNetwork
from bdh.vision.saccade.stopping import held
from bdh.vision.saccade.views import ResizedView, WholeView
from bdh.vision.task import Batch, Result, one_view, row_keys, stream

Rewards = tuple[Float[Array, "B G"], Float[Array, "B G"]]  # hard and easy


class Replay(NamedTuple):
    """A batch's rollouts, carried to its further policy updates."""

    stored: Bool[Array, " B"]  # false after a skipped step
    key: UInt32[Array, "B 2"]  # of the step that drew the views
    actions: Float[Array, "B G K E 3"]
    log_prob: Float[Array, "B G"]
    advantages: Float[Array, "B G"]


def rewards(gain: Float[Array, "B G"], error: Float[Array, "B G"], scale: float) -> Rewards:
    """From each rollout's information gain and final error.

    Easy is measured up from the group's worst. Were it −error, gating it to 0 would reward failure.
    """
    return stop_gradient((scale * gain, scale * (error.max(-1, keepdims=True) - error)))


def views_of(config: VisionConfig, batch: Batch, context: Context | None = None) -> View:
    """Augmented if the context is one of training."""
    training = context if context is not None and context.train else None
    if config.mode.cross_view and context is not None:  # in validation too, or nothing would be hidden
        crossed = functools.partial(CrossView.of, config=config, train=context.train)
        return jax.vmap(crossed)(row_keys(context, "view"), batch["image"], batch["aspect"])
    if not config.mode.own_resolution:
        images = batch["image"] if training is None else one_view(config, batch, training)[0]
        return jax.vmap(functools.partial(ResizedView.of, config=config))(images)
    if training is None:
        return WholeView(batch["mipmap"], batch["size"], jax.vmap(lambda _: augment.Crop.whole())(batch["size"]))
    # With an aspect of 1 the crop's shape is drawn in fractions, and so around the picture's own.
    crops = jax.vmap(lambda key: augment.random_crop(key, jnp.ones(()), config.augment))(row_keys(training, "view"))
    return WholeView(batch["mipmap"], batch["size"], crops, row_keys(training, "colour"))


def _cross_entropy(logits: Float[Array, "K R classes"], labels: Int[Array, " R"]) -> Float[Array, "K R"]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.broadcast_to(labels, logits.shape[:-1]))


def _stop_draws(context: Context, group: int, glimpses: int) -> Float[Array, "K R"] | float:
    if not context.train:
        return 0.5
    drawn = jax.vmap(lambda key: jax.random.uniform(key, (group, glimpses)))(row_keys(context, "stop"))
    return drawn.reshape(-1, glimpses).T


class SaccadeObjective(SaccadeNetwork):
    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Result:
        config, options = self.config, self.config.mode
        group = options.rollouts if context.train else 1
        context, replaying = self._replay_context(context)
        views = views_of(config, batch, context)
        action_inputs = self._action_inputs(context, group, replaying)
        trajectory, entropy = self.encoder(views, action_inputs, train=context.train, rows=context.rows)
        last: Array | int = options.num_glimpses - 1
        if context.train and options.min_glimpses:
            last = jax.random.randint(stream(context, "glimpses"), (), options.min_glimpses - 1, options.num_glimpses)
        taken = (jnp.arange(options.num_glimpses) <= last)[:, None]
        summary = trajectory.seen.summary[last].reshape(-1, group, config.vision.embed_dim)

        loss, gain, error, metrics = jnp.zeros(()), jnp.zeros(()), jnp.zeros(()), {}
        if options.pixel_weight:
            images = jax.vmap(lambda view: view.overview(config))(views)
            masked = isinstance(views, CrossView) and not options.loss_on_all_patches
            scored = views.hidden.repeat(group, 0) if masked else None  # type: ignore[union-attr]
            final, gains = self._pixel_errors(trajectory, images.repeat(group, 0), scored, last)
            loss, metrics["reconstruction"] = options.pixel_weight * final.mean(), final.mean()
            error, gain = options.pixel_weight * final, options.pixel_weight * jnp.sum(gains * taken, 0)
            if not context.train:
                metrics |= self._pixel_metrics(trajectory.seen, images)
        looked, stop_log_prob, right = jnp.broadcast_to(taken, trajectory.log_prob.shape), jnp.zeros(()), None
        if options.classify_weight:
            logits, labels = self.classifier(trajectory.seen.summary), batch["label"].repeat(group)
            seen = _cross_entropy(logits, labels)
            loss += options.classify_weight * seen.mean(where=taken)  # also after a stop, so that going on stays good
            if share := options.classify_reward_weight:
                blank = _cross_entropy(self.classifier(trajectory.blank.summary), labels)
                error, gain = error + share * seen[last], gain + share * jnp.sum((blank - seen) * taken, 0)
            if options.may_stop:
                looked, stop_log_prob = self.stopping(logits, _stop_draws(context, group, len(logits)))
                metrics["glimpses"] = looked.sum(0).mean()
            hits, right = logits.argmax(-1) == labels, jnp.exp(-held(seen, looked)[-1])
            metrics["accuracy"] = held(hits, looked)[-1].mean()
            if not context.train:
                metrics |= {f"accuracy_after_{count}": hit.mean() for count, hit in enumerate(hits, 1)}
        if not context.train:
            metrics["pixels_sampled"] = options.samples(looked.sum(0).mean())
        if options.lejepa_weight:
            z = Projection(config.vision, name="projection")(summary, Mode(Rollout.of(0), context.train, context.rows))
            term, parts = lejepa_loss(z, stream(context, "sigreg"), options.sigreg_weight, options.sigreg_directions)
            loss, metrics = loss + options.lejepa_weight * term, metrics | parts
        if options.distill_weight:
            projection = Projection(config.vision, name="distillation")
            by_image = trajectory.seen.summary.swapaxes(0, 1).reshape(len(summary), -1, config.vision.embed_dim)
            z = projection(by_image, Mode(Rollout.of(0), context.train, context.rows))
            distances = cosine_distance(z, batch["cls"][:, None]).reshape(-1, options.num_glimpses).T
            loss, metrics["cls_cosine"] = (
                loss + options.distill_weight * distances.mean(where=taken),
                distances[last].mean(),
            )
        carry = None
        if options.uses_gdpo and context.train:
            if right is not None and options.reward == "answer":
                most = options.samples(options.num_glimpses)
                saved = (most - options.samples(looked.sum(0))) / most
                both = stop_gradient((right.reshape(-1, group), saved.reshape(-1, group)))
            else:
                both = rewards(gain.reshape(-1, group), error.reshape(-1, group), options.reward_scale)
            log_prob = (jnp.sum(trajectory.log_prob * looked, 0) + stop_log_prob).reshape(-1, group)
            term, policy, carry = self._policy_loss(trajectory, log_prob, both, context, replaying)
            loss, metrics = loss + term - options.entropy_weight * entropy, {**metrics, **policy, "entropy": entropy}
        if context.train and options.gaze != "search":
            metrics["action_clamp_rate"] = jnp.mean((trajectory.actions < 0) | (trajectory.actions > 1))
        return Result(loss, metrics, summary[:, 0], {}, carry=carry)

    @nn.nowrap
    def _action_inputs(self, context: Context, group: int, replaying: Array | None) -> ActionInputs:
        keys, glimpses = row_keys(context, "gaze"), self.config.mode.num_glimpses
        drawn = draw_action_inputs(self.config, keys, group_size=group, glimpses=glimpses, explore=context.train)
        if replaying is None:
            return drawn
        stored = context.carry.actions.reshape(-1, *context.carry.actions.shape[2:]).swapaxes(0, 1)
        return drawn._replace(actions=stored, forced=jnp.broadcast_to(replaying, drawn.forced.shape))

    def _pixel_errors(
        self,
        trajectory: Trajectory,
        images: Float[Array, "R S S C"],
        scored: Bool[Array, "R S S 1"] | None,
        last: Int[Array, ""] | int,
    ) -> tuple[Float[Array, " R"], Float[Array, "K R"]]:
        """The last reconstruction's, and by how much each glimpse lowered it."""
        target = jnp.moveaxis(augment.normalize(images, self.config.augment), -1, 1)

        def error(planes: Array) -> Array:
            if scored is None:
                return jnp.square(planes - target).mean((1, 2, 3))
            errors = jnp.square(planes - target).mean(1) * scored[..., 0]
            return errors.sum((1, 2)) / jnp.maximum(scored.sum((1, 2, 3)), 1)

        final = error(self.reconstruct(trajectory.seen, last))
        if self.config.mode.reward != "over_blank":  # the gains add up to the first error less the last
            return final, jnp.zeros_like(trajectory.log_prob).at[0].set(error(jnp.zeros(())) - final)
        seen, blank = stop_gradient((trajectory.seen, trajectory.blank))
        return final, self.after_each(seen, blank, error) - self.after_each(seen, seen, error)

    def _pixel_metrics(self, seen: Outcome, images: Float[Array, "B S S C"]) -> dict[str, Array]:
        """The error after each glimpse, and that of a uniform downsample with as many samples as they all have."""
        errors = jnp.square(self.reconstructions(seen) - images).mean((1, 2, 3, 4))
        side = round(math.sqrt(self.config.mode.samples(self.config.mode.num_glimpses)))
        small = jax.image.resize(images, (len(images), side, side, images.shape[-1]), "cubic")
        downsample = jnp.clip(jax.image.resize(small, images.shape, "cubic"), 0, 1)
        return {
            "pixel_mse": errors[-1],
            **{f"pixel_mse_after_{count}": error for count, error in enumerate(errors, 1)},
            "pixel_mse_of_downsample": jnp.square(downsample - images).mean(),
        }

    @nn.nowrap
    def _replay_context(self, context: Context) -> tuple[Context, Array | None]:
        """On a batch's later updates, the context of its first, so that views and dropout repeat too."""
        if context.carry is None:
            return context, None
        replaying = (context.step % self.config.mode.policy_updates > 0) & context.carry.stored.all()
        key = jnp.where(replaying, context.carry.key[0], jax.random.key_data(context.key))
        return dataclasses.replace(context, key=jax.random.wrap_key_data(key)), replaying

    @nn.nowrap
    def _policy_loss(
        self, trajectory: Trajectory, log_prob: Array, both: Rewards, context: Context, replaying: Array | None
    ) -> tuple[Array, Mapping[str, Array], Replay | None]:
        options, carry = self.config.mode.gdpo, None
        old, advantages = stop_gradient(log_prob), gdpo.gdpo_advantages(*both, options)
        if replaying is not None:
            before: Replay = context.carry
            old, advantages = optax.tree.where(replaying, (before.log_prob, before.advantages), (old, advantages))
            carry = Replay(
                stored=jnp.ones_like(before.stored),
                key=jnp.broadcast_to(jax.random.key_data(context.key), before.key.shape),
                actions=trajectory.actions.swapaxes(0, 1).reshape(before.actions.shape),
                log_prob=old,
                advantages=advantages,
            )
        metrics = gdpo.policy_metrics(*both, advantages=advantages, log_prob=log_prob, old_log_prob=old, config=options)
        return gdpo.gdpo_loss(log_prob, old, advantages, options), metrics, carry
