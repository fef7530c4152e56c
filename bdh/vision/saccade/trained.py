"""A trained saccade model, ready to use."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree
from PIL import Image

from bdh.errors import Error
from bdh.training.task import Variables
from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.encoder import Features
from bdh.vision.saccade import drawing
from bdh.vision.saccade.foveation import gaze_of
from bdh.vision.saccade.model import RecurrentAttention, Trajectory
from bdh.vision.saccade.objective import views_of
from bdh.vision.saccade.policy import draw_action_inputs
from bdh.vision.saccade.readout import SaccadeNetwork
from bdh.vision.saccade.stopping import Stopping, held
from bdh.vision.saccade.types import Look
from bdh.vision.task import Batch
from bdh.vision.trained import VisionModel, in_padded_rows

_MOST_GLIMPSES = 1024


class SaccadeModel(VisionModel):
    """Its `embed` gives the eyes' summary; `steps` counts glimpses, and `patches` are the last one's tokens."""

    def __init__(self, config: VisionConfig, variables: Variables, step: int, classes: Sequence[str] = ()) -> None:
        super().__init__(config, variables, step, classes)
        self.model, self.steps = RecurrentAttention(config), config.mode.num_glimpses
        self._outputs = {name: value for name, value in variables["params"].items() if name != "encoder"}

    def look(self, images: Any, glimpses: int | None = None) -> Look:
        """Lets the eyes explore some pictures.

        Args:
            images: as for `embed`: files, Pillow images or arrays, of any sizes.
            glimpses: how many; by default as many as in training.

        Returns:
            A named tuple of NumPy arrays for B images and K glimpses: `centers` (B, K, 2) as fractions (x, y),
            `sigmas` (B, K), `glimpses` (B, K, P, P, C), `logits` (B, K, classes) and `reconstructions`
            (B, K, S, S, C). With several eyes the first three have an axis for them after K. The last two are None
            if the model was trained without classes, or without pixels. `taken` (B, K) is false once a model with
            `mode.may_stop` has stopped, and the others then repeat its last glimpse.

        Example:
            >>> import bdh
            >>> look = bdh.load("saccade_run").look([np.zeros((30, 50), np.uint8)], glimpses=3)
            >>> look.centers.shape, look.logits.shape
            ((1, 3, 2), (1, 3, 6))
        """
        look = self._look(images, glimpses)
        if self._config.mode.num_eyes > 1:
            return look
        return look._replace(
            centers=look.centers[:, :, 0], sigmas=look.sigmas[:, :, 0], glimpses=look.glimpses[:, :, 0]
        )

    def _animation(
        self, pictures: Sequence[Image.Image], glimpses: int | None = None, variables: Variables | None = None
    ) -> Float[np.ndarray, "K height width 3"]:
        """A frame for each glimpse, with the pictures side by side. `variables` stand in for the model's."""
        frames = zip(*self._moments(pictures, glimpses, variables), strict=True)
        return np.stack([drawing.sheet(frame) for frame in frames])

    def _moments(
        self, pictures: Sequence[Image.Image], glimpses: int | None = None, variables: Variables | None = None
    ) -> list[list[drawing.Moment]]:
        """What to draw of each picture after each glimpse."""
        look, framing = self._look(pictures, glimpses, variables), self._config.validation_framing
        rows = (jax.tree.map(operator.itemgetter(row), look) for row in range(len(pictures)))
        return [
            drawing.moments(picture, framing.box(*picture.size), own, self.classes)
            for picture, own in zip(pictures, rows, strict=True)
        ]

    def _look(self, images: Any, glimpses: int | None, variables: Variables | None = None) -> Look:
        """Always with an axis for the eyes."""
        params = variables["params"] if variables else {**self._outputs, "encoder": self.variables["params"]}
        run, parts = functools.partial(self._compiled_look, params, glimpses=self._checked(glimpses)), []
        for shapes, batch in self._batches(images):
            # The gaze is in fractions of what the eyes can reach, which for a resized picture is its middle.
            boxes = np.array([self._config.validation_framing.box(*each) for each in shapes], np.float32)
            corners, ends = np.split(boxes[:, None, None], 2, -1)
            sizes, look = np.array(shapes, np.float32)[:, None, None], in_padded_rows(run, batch)
            centers = (corners + (ends - corners) * look.centers) / sizes
            parts.append(look._replace(centers=centers, sigmas=look.sigmas * (ends - corners).min(-1) / sizes.min(-1)))
        return jax.tree.map(lambda *each: np.concatenate(each), *parts)

    def _checked(self, glimpses: int | None) -> int:
        if glimpses is None:
            return self.steps
        if not isinstance(glimpses, int | np.integer) or not 1 <= glimpses <= _MOST_GLIMPSES:
            raise Error(f"a saccade model takes at least one glimpse and at most {_MOST_GLIMPSES:,}, not {glimpses!r}")
        return int(glimpses)

    def _arguments(self, batch: Batch, glimpses: int) -> tuple[PyTree, ...]:
        views = views_of(self._config, {**batch, "image": batch["image"] / 255} if "image" in batch else batch)
        keys = jax.vmap(lambda _: jax.random.key(0))(views[0])  # a random gaze is the same for every image
        action_inputs = draw_action_inputs(self._config, keys, group_size=1, glimpses=glimpses, explore=False)
        return views, action_inputs

    def _roll_out(self, variables: Variables, batch: Batch, glimpses: int) -> Trajectory:
        return self.model.apply(variables, *self._arguments(batch, glimpses))[0]

    def _taken(self, params: PyTree[Array], summaries: Float[Array, "K B d"]) -> Bool[Array, "K B"]:
        if not self._config.mode.may_stop:
            return jnp.ones(summaries.shape[:2], bool)
        logits = summaries @ params["classifier"]["kernel"] + params["classifier"]["bias"]
        return Stopping().apply({"params": params["stopping"]}, logits)[0]  # type: ignore[return-value]

    def _apply(self, variables: Variables, batch: Batch, steps: int) -> Features:
        trajectory = self._roll_out(variables, batch, self._checked(steps))
        taken = self._taken(self._outputs, trajectory.seen.summary)
        summary, tokens = (held(each, taken)[-1] for each in (trajectory.seen.summary, trajectory.tokens))
        grid = round(tokens.shape[1] ** 0.5)
        return Features(summary, tokens.reshape(len(tokens), grid, grid, -1))

    @functools.cached_property
    def _compiled_look(self) -> Any:
        def look(params: PyTree[Array], batch: Batch, glimpses: int) -> Look:
            options, trajectory = self._config.mode, self._roll_out({"params": params["encoder"]}, batch, glimpses)
            gaze = jnp.vectorize(
                lambda action: gaze_of(action, options.fovea_radius_scale)[:2], signature="(3)->(2),()"
            )
            linear = params.get("classifier", params.get("probe"))
            logits = None if linear is None else trajectory.seen.summary @ linear["kernel"] + linear["bias"]
            network = SaccadeNetwork(self._config, 0).bind({"params": params})
            pixels = network.reconstructions(trajectory.seen) if options.pixel_weight else None
            seen = jnp.clip(augment.denormalize(trajectory.glimpses, self._config.augment), 0, 1)
            centers, sigmas = gaze(trajectory.actions)
            taken = self._taken(params, trajectory.seen.summary)
            parts = Look(centers, sigmas, seen, logits, pixels, None)  # type: ignore[arg-type]
            return jax.tree.map(lambda leaf: held(leaf, taken).swapaxes(0, 1), parts)._replace(taken=taken.T)

        return jax.jit(look, static_argnames="glimpses")
