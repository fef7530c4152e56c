"""Next-token prediction as a task on the loop."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence

import grain
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from bdh.config.code import value_of
from bdh.errors import Error
from bdh.language.architectures import make_model
from bdh.language.checks import Checks
from bdh.language.config import LanguageConfig
from bdh.language.data import Rows
from bdh.language.loss import Predictions, predict
from bdh.language.mixture import Mixture
from bdh.language.model import BDH, refuse_variant
from bdh.language.sampling import Sampler
from bdh.layer import sharding, stock
from bdh.layer.chips import chip_of
from bdh.layer.context import DATA_AXIS, NEURON_AXIS, density_samples
from bdh.training.lineage import Extent
from bdh.training.task import Artifact, Context, Outputs, Part, Task, Variables, changing, with_added_losses

logger = logging.getLogger(__name__)

_CPU_TOKENS = 512  # a core's share at once: enough for large products, few enough to stay near the cache


def _density(sown: Variables, mask: Array | None) -> dict[str, Array]:
    """Over all of the model's `BDHLayer`s."""
    each = [leaf for path, leaf in jax.tree.leaves_with_path(sown) if jax.tree_util.DictKey("density") in path]
    if len({leaf.shape for leaf in each}) != 1:
        return {}
    shares = jnp.stack(each).mean(0)
    weights = jnp.ones(shares.shape[:2]) if mask is None else density_samples(mask, 1)
    x, y = (shares * weights[..., None]).sum((0, 1)) / jnp.maximum(weights.sum(), 1)
    return {"x_density": x, "y_density": y}


class NextTokenTask(Task):
    unit = "tokens"
    _fits_itself_to_memory = _draws_on_device = True
    _size_options = ("training.block_size", "model.mlp_internal_dim_multiplier")

    def __init__(self, config: LanguageConfig, data: Rows) -> None:
        length, needed = config.training.block_size, data.tokenizer.vocab_size
        if (config.model.vocab_size or needed) < needed:
            raise Error(f"model.vocab_size ({config.model.vocab_size}) is below the tokenizer's {needed}; unset it")
        self.config, self.data = config, data
        if config.dataset.is_synthetic or (config.dataset.has_answers and not config.dataset.parts):
            self.unit = "answer tokens"
        self.model = make_model(
            dataclasses.replace(config.model, loss_scaled=True), config.model.vocab_size or needed, length
        )
        self.width, self._tokens_a_row = config.model.n_embd, length
        self.neuron_groups = sharding.neuron_groups(config.model) if config.model.type == "bdh" else 1
        if (config.runtime.mesh.neuron or 1) > 1:
            refuse_variant(self.model, sharding.NEURON_SHARDING, **sharding.SPLITS_BY_NEURON)

    def init(self, key: Array) -> Variables:
        return self.model.init(key, jnp.zeros((1, 1), jnp.int32))

    def loss(self, variables: Variables, batch: Mapping[str, Array], context: Context) -> Outputs:
        tokens, targets = batch["tokens"], batch["targets"]
        mutable = ["intermediates", *changing(variables, context)]
        model = self.model.bind(variables, rngs={"dropout": context.key}, mutable=mutable)
        # Padding comes last, so only the losses that a block adds have need of the mask.
        mask = batch.get("mask") if self.config.model.own_block or self.config.model.sparsity_penalty else None
        predictions, state = predict(
            model,
            tokens,
            targets,
            context.carry,
            mask=mask,
            reset=batch.get("reset"),
            train=context.train,
            rows=context.rows,
        )
        changed = {name: model.variables[name] for name in mutable if name in model.variables}
        density = _density(changed.get("intermediates", {}), batch.get("mask"))
        return with_added_losses(self._outputs(predictions, state, density, batch, context), changed)

    def _outputs(
        self,
        predictions: Predictions,
        state: PyTree,
        density: dict[str, Array],
        batch: Mapping[str, Array],
        context: Context,
    ) -> Outputs:
        (losses, correct), targets = predictions, batch["targets"]
        counted = batch.get("answers", batch.get("mask"))
        if counted is None:
            return Outputs(losses.mean(), density, losses.size, None if context.carry is None else state)

        by_token = {"accuracy": correct} if "answers" in batch else {}
        if not context.train:
            tokenizer = self.data.tokenizer
            end = tokenizer.end_token() if self.config.dataset.marks_ends else -1  # which is no text
            by_token["bytes"] = jnp.asarray(tokenizer.byte_lengths())[targets] * (targets != end)
        if "answers" not in batch:
            late = jnp.arange(counted.shape[1]) >= counted.shape[1] // 2
            by_token |= {"late_nats": losses * late, "late_share": late}

        def mean(values: Array) -> Array:
            return (values * counted).sum() / jnp.maximum(counted.sum(), 1)

        return Outputs(mean(losses), {name: mean(each) for name, each in by_token.items()} | density, counted.sum())

    def summarize(self, means: Mapping[str, float]) -> Mapping[str, float]:
        if "bytes" not in means:
            return means
        loss = means["loss"]
        particular = {"accuracy": means["accuracy"]} if "accuracy" in means else {}
        if "late_nats" in means:
            particular = {"second_half_loss": means["late_nats"] / (means["late_share"] or math.nan)}
        return {
            "bits_per_byte": loss / math.log(2) / (means["bytes"] or math.nan),
            "perplexity": math.exp(loss) if loss < 700 else math.inf,
            **particular,
            **{name: value for name, value in means.items() if name.endswith("density")},
        }

    def train_data(self) -> grain.MapDataset:
        return self.data.epoch()

    def train_stream(self, seed: int, batch_size: int) -> grain.MapDataset:
        return self.data.stream(seed, batch_size)

    def valid_data(self) -> grain.MapDataset | Mapping[str, grain.MapDataset]:
        return self.data.validation(self.config.training.batch_size)

    def _validation_parts(self) -> dict[str, Part]:
        shares = self.data.shares if isinstance(self.data, Mixture) else {}
        return {name: Part(part.examples, shares.get(name, 1)) for name, part in super()._validation_parts().items()}

    def initial_carry(self, rows: int) -> PyTree:
        return self.model.initial_state(rows) if self.config.training.carry_state else None

    def partition(self, path: tuple[str, ...], shape: tuple[int, ...]) -> PartitionSpec:
        if path in (("carry", "rho"), ("carry", "key")) and self.neuron_groups > 1:
            return sharding.Axes(DATA_AXIS, NEURON_AXIS).state()
        return super().partition(path, shape)

    def micro_batch_rows(self, device: jax.Device) -> int | None:
        on_cpu = (self.config.chip or chip_of(device)).platform == "cpu"
        return max(1, _CPU_TOKENS // self.config.training.block_size) if on_cpu else None

    def _check_before_training(self) -> None:
        config = self.model.config
        if (
            config.has_own_code
            or callable(value_of(self.config.model.type))
            or (stock.is_edited() and isinstance(self.model, BDH))
        ):
            checks = Checks(self.model.clone(config=dataclasses.replace(config, dtype="float32")))
            if fault := checks.causality():
                raise Error(
                    f"this model {fault}, so its loss would mean nothing; bdh.testing.check_model repeats this check"
                )
            if fault := checks.splits():
                logger.warning("This model %s. Sampling, scoring and carried state read in pieces", fault)

    @functools.cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.model, self.data.tokenizer, self.config.dataset.marks_ends, self.config.dataset.has_answers)

    def _has_artifacts(self, final: bool) -> bool:
        return final and self.config.generation.max_tokens != 0 and not self.config.dataset.is_synthetic

    def artifacts(self, variables: Variables, final: bool) -> Mapping[str, Artifact]:
        generation = self.config.generation
        if not self._has_artifacts(final):
            return {}
        [continuation] = self._sampler.generate(variables, [generation.prompt], generation)
        return {"sample": generation.prompt + continuation}

    def _extents(self) -> Sequence[Extent]:
        return self.data.extents

    def _held_out(self) -> tuple[str, int, str]:
        return self.data.held_out

    def files(self) -> Mapping[str, str]:
        return {"vocab.json": self.data.tokenizer.to_json()}

    def fingerprint(self) -> str:
        return self.data.fingerprint
