"""What every vision objective shares: images, the rollout, the online probe and pictures."""

import abc
import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from bdh.layer import sharding, stock
from bdh.layer.chips import chip_of
from bdh.runtime.cache import digest
from bdh.training.lineage import Extent
from bdh.training.task import Artifact, Context, Outputs, Task, Variables, changing, with_added_losses
from bdh.vision import augment, pictures
from bdh.vision.config import VisionConfig
from bdh.vision.data import sources
from bdh.vision.data.decoding import Framing
from bdh.vision.data.images import Images
from bdh.vision.encoder import Mode, Rollout
from bdh.vision.stem import Dense
from bdh.vision.transfer import transferable

Batch = Mapping[str, Array]  # image (B, S, S, C) in [0, 1], and aspect, label and index (B,)

_CPU_TOKENS = 600  # a core's share at once


class Result(NamedTuple):
    """What an objective's module returns."""

    loss: Array
    metrics: dict[str, Array]
    summary: Array  # (B, d), for the probe
    sheets: dict[str, list[Array]]  # rows of images in [0, 1]; compiled away except when drawing
    patches: Array | None = None  # (B, h, w, d) of the first row of the first sheet
    carry: Any = None


def stream(context: Context, name: str) -> Array:
    """A key for one purpose, shared by all rows."""
    return jax.random.fold_in(context.key, int(digest(name), 16) % 2**31)


def row_keys(context: Context, name: str) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(stream(context, name), context.rows)


def draw_mode(config: VisionConfig, context: Context) -> Mode:
    least, most = config.least_steps, config.most_steps
    if not context.train:
        return Mode(Rollout.of(most))
    steps = jax.random.randint(stream(context, "rollout"), (), least, most + 1)
    rollout = Rollout(steps, least, most, config.training.rollout_backprop_steps)
    whole_batch = config.mode.type == "lejepa" or config.vision.projection_batch_norm
    return Mode(rollout, train=True, rows=context.rows, whole_batch=whole_batch)


def one_view(config: VisionConfig, batch: Batch, context: Context, name: str = "view") -> tuple[Array, augment.Crop]:
    """An augmented view of each image in training; in validation, the image as it comes."""
    if not context.train:
        return batch["image"], jax.vmap(lambda _: augment.Crop.whole())(context.rows)
    view = functools.partial(augment.random_view, size=config.vision.image_size, config=config.augment)
    return jax.vmap(view)(row_keys(context, name), batch["image"], batch["aspect"])


def psnr(mse: float) -> float:
    return -10 * math.log10(mse) if mse > 0 else math.nan


class _Probe(nn.Module):
    """The parameters of the online linear probe."""

    width: int
    classes: int

    @nn.compact
    def __call__(self) -> None:
        Dense(self.classes, "float32", nn.initializers.zeros, role="default", name="probe")(jnp.zeros((1, self.width)))


class VisionTask(Task):
    """A subclass supplies `objective`: a module from (batch, context) to a `Result`."""

    unit = "images"
    probed = True  # whether it trains an online probe, given labels
    _undeclared_role = "no_decay"
    _fits_itself_to_memory = _draws_on_device = True
    _size_options = ("vision.image_size", "vision.mlp_internal_dim_multiplier")

    def __init__(self, config: VisionConfig, train_framing: Framing | None = None) -> None:
        encoder = dataclasses.replace(config.vision, loss_scaled=True)
        self.config = dataclasses.replace(config, vision=encoder)
        self.source = sources.locate(config.dataset, config.canvas.size)
        self.train_images = Images(self.source.train, train_framing or config.training_framing, config.dataset)
        self.valid_images = Images(self.source.val, config.validation_framing, config.dataset)
        self.train_images.warn_of_skips("training")
        self.valid_images.warn_of_skips("validation")
        self.width = encoder.embed_dim
        self.neuron_groups = sharding.neuron_groups(encoder.layer_options()) if encoder.type == "bdh" else 1
        if (config.runtime.mesh.neuron or 1) > 1:
            stock.refuse(encoder.layer_options(), sharding.NEURON_SHARDING, **sharding.SPLITS_BY_NEURON)
        self.spans_batch = self.spans_batch or encoder.projection_batch_norm

    @property
    def data_summary(self) -> str:
        sizes = f"{len(self.train_images):,} training and {len(self.valid_images):,} validation images"
        return f"{sizes}, in {self.source.classes:,} classes" if self.source.classes else f"{sizes}, without classes"

    @property
    @abc.abstractmethod
    def objective(self) -> nn.Module: ...

    def prepare(self, variables: Variables, batch: Batch, context: Context) -> Batch:
        """The batch as the objective sees it."""
        return {**batch, "image": batch["image"] / 255}

    def init(self, key: Array) -> Variables:
        batch = jax.tree.map(jnp.asarray, self.valid_data()[:1].batch(1)[0])
        context = Context(jnp.zeros((), jnp.int32), key, False, jnp.arange(1))
        variables = dict(self.objective.init(key, self.prepare(self.frozen(), batch, context), context))
        if self.probed and (classes := self.source.classes):
            probe = _Probe(self.config.vision.embed_dim, classes).init(key)["params"]["probe"]
            variables["params"] = {**variables["params"], "probe": probe}
        return variables

    def _apply(self, variables: Variables, batch: Batch, context: Context) -> tuple[Result, Any]:
        if self.config.training.freeze_encoder:
            params = variables["params"]
            variables = {**variables, "params": {**params, "encoder": jax.lax.stop_gradient(params["encoder"])}}
        return self.objective.apply(  # type: ignore[return-value]
            variables,
            self.prepare(variables, batch, context),
            context,
            rngs={"dropout": stream(context, "dropout")},
            mutable=changing(variables, context),
        )

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Outputs:
        result, changed = self._apply(variables, batch, context)
        loss, metrics = result.loss, result.metrics
        if self.probed and self.source.classes:
            probe = variables["params"]["probe"]
            logits = jax.lax.stop_gradient(result.summary) @ probe["kernel"] + probe["bias"]
            probe_loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
            loss += probe_loss - jax.lax.stop_gradient(probe_loss)  # trains the probe, and adds zero to the value
            metrics = {**metrics, "probe_accuracy": jnp.mean(logits.argmax(-1) == batch["label"])}
        return with_added_losses(Outputs(loss, metrics, carry=result.carry), changed)

    def optimizer_labels(self, params: PyTree) -> PyTree:
        labels = super().optimizer_labels(params)
        frozen = jax.tree.map(lambda _: "frozen", labels["encoder"])
        return {**labels, "encoder": frozen} if self.config.training.freeze_encoder else labels

    def _transferable(self, stored: Variables, wanted: Variables, classes: Sequence[str]) -> Variables:
        return transferable(stored, wanted, same_classes=list(classes) in ([], list(self.source.names)))

    def summarize(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """A metric named `pixel_mse…` is reported as `psnr…`. Numbered ones come in their numbers' order."""
        names = sorted(means, key=lambda name: (name.rstrip("0123456789"), len(name), name))
        return {
            name.replace("pixel_mse", "psnr"): psnr(means[name]) if "pixel_mse" in name else means[name]
            for name in names
        }

    def train_data(self) -> grain.MapDataset:
        return grain.MapDataset.source(self.train_images)

    def train_stream(self, seed: int, batch_size: int) -> grain.MapDataset:
        if not self._redraws:
            return super().train_stream(seed, batch_size)
        indices = grain.MapDataset.range(len(self.train_images)).seed(seed).shuffle().repeat()
        return indices.map_with_index(lambda place, index: self.train_images.redrawn(index, (1, seed, place)))

    @property
    def _redraws(self) -> bool:
        """Whether each training example is made afresh."""
        return self.source.train.redraw is not None and self.config.mode.teacher.type != "features"

    def valid_data(self) -> grain.MapDataset:
        return self.mixed(grain.MapDataset.source(self.valid_images))

    @staticmethod
    def mixed(examples: grain.MapDataset) -> grain.MapDataset:
        """Folders are sorted by class, which would skew any statistic of a batch."""
        return examples.shuffle(seed=0)

    def micro_batch_rows(self, device: jax.Device) -> int | None:
        on_cpu = (self.config.chip or chip_of(device)).platform == "cpu"
        return max(1, _CPU_TOKENS // self.config.vision.grid**2) if on_cpu else None

    def show(self, variables: Variables) -> Result:
        """The objective's result on a few fixed validation images."""
        shown = self.config.training.shown_images
        return jax.device_get(self._show(variables, self.valid_data()[:shown].batch(shown)[0]))

    def _has_artifacts(self, final: bool) -> bool:
        return self.config.training.shown_images > 0

    @functools.cached_property
    def _show(self) -> Any:
        def show(variables: Variables, batch: Batch) -> Result:
            context = Context(jnp.zeros((), jnp.int32), jax.random.key(0), False, jnp.arange(len(batch["image"])))
            return self._apply(variables, batch, context)[0]

        return jax.jit(show)

    def artifacts(self, variables: Variables, final: bool) -> Mapping[str, Artifact]:
        result = self.show(variables)
        sheets: dict[str, list[Any]] = dict(result.sheets)
        images = sheets.pop("features")
        sheets["features"] = [images[0], pictures.pca_colours(result.patches), *map(pictures.pca_colours, images[1:])]
        sheets["views"] = sheets.get("views") or self._views
        return {name: pictures.sheet(rows) for name, rows in sheets.items()}

    @functools.cached_property
    def _views(self) -> list[np.ndarray]:
        """Training images, above two augmented views of each."""
        shown = self.config.training.shown_images
        batch = self.mixed(grain.MapDataset.source(self.train_images))[:shown].batch(shown)[0]
        batch = {**batch, "image": batch["image"] / np.float32(255)}

        @jax.jit
        def view(seed: Array) -> Array:
            context = Context(seed, jax.random.key(seed), True, jnp.arange(len(batch["image"])))
            return one_view(self.config, batch, context)[0]

        return [batch["image"], np.asarray(view(0)), np.asarray(view(1))]

    def _extents(self) -> Sequence[Extent]:
        splits = [(self.valid_images, 0), *[(self.train_images, 1)] * (not self.config.dataset.whole)]
        return [Extent(str(each.item(i)), key, 1, side) for each, side in splits for i, key in enumerate(each.keys)]

    def _held_out(self) -> tuple[str, int, str]:
        return self.source.held_out, len(self.valid_images), "images"

    def files(self) -> Mapping[str, str]:
        return {"classes.json": json.dumps(list(self.source.names), indent=0) + "\n"} if self.source.classes else {}

    def fingerprint(self) -> str:
        return digest([self.train_images.fingerprint, self.valid_images.fingerprint])
