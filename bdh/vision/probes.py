"""Judging frozen features: a linear probe, nearest neighbours, and a measure of collapse."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.sparse

from bdh.training.task import Variables
from bdh.vision import confusion
from bdh.vision.data.images import Images
from bdh.vision.task import VisionTask
from bdh.vision.trained import Inputs, VisionModel

_PENALTIES = (1e-6, 1e-4, 1e-2, 1e-1, 1.0)  # per example, on standardized features
_NEIGHBOURS, _TEMPERATURE = 20, 0.07
_SCORES = 1 << 22  # held at once

Describe = Callable[[Inputs], np.ndarray]


class Labelled(NamedTuple):
    features: np.ndarray  # (records, width)
    labels: np.ndarray


def _standardized(train: Labelled, valid: Labelled) -> tuple[np.ndarray, np.ndarray]:
    mean, deviation = train.features.mean(0), train.features.std(0) + np.float32(1e-6)
    return (train.features - mean) / deviation, (valid.features - mean) / deviation


def ridge_accuracy(train: Labelled, valid: Labelled) -> float:
    """Ridge regression onto one-hot labels. A fifth of the training set, held out, picks the penalty.

    scikit-learn's would hold an array of images × classes, which for ImageNet is 10 GB.
    """
    x, x_valid = _standardized(train, valid)
    if x.shape[1] > len(x):  # as with pixels: the weights lie in the span of the images, so solve there
        basis, coordinates = scipy.linalg.qr(x.T, mode="economic")
        x, x_valid = coordinates.T, x_valid @ basis
    prior, held = np.bincount(train.labels) / len(x), np.random.RandomState(0).permutation(len(x)) % 5 == 0

    def moments(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        one_hot = scipy.sparse.csr_array((np.ones(len(x), x.dtype), (labels, np.arange(len(x)))), (len(prior), len(x)))
        return x.T @ x, (one_hot @ x - np.outer(prior, x.sum(0))).T

    def fit(gram: np.ndarray, moment: np.ndarray, penalty: float) -> np.ndarray:
        return np.linalg.solve(gram + penalty * len(x) * np.eye(len(gram)), moment).astype(np.float32)

    def accuracy(weights: np.ndarray, x: np.ndarray, labels: np.ndarray) -> float:
        blocks = np.array_split(x, len(x) * len(prior) // _SCORES + 1)
        return float(np.mean(np.concatenate([(block @ weights + prior).argmax(1) for block in blocks]) == labels))

    (gram, moment), x_held = moments(x, train.labels), x[held]
    rest = [whole - part for whole, part in zip((gram, moment), moments(x_held, train.labels[held]), strict=True)]
    penalty = max(_PENALTIES, key=lambda penalty: accuracy(fit(rest[0], rest[1], penalty), x_held, train.labels[held]))
    return accuracy(fit(gram, moment, penalty), x_valid, valid.labels)


def knn_accuracy(train: Labelled, valid: Labelled) -> float:
    """The 20 nearest training images by cosine vote, each with weight exp(cosine / 0.07)."""
    import sklearn
    from sklearn.neighbors import KNeighborsClassifier

    known, queries = _standardized(train, valid)
    count = min(_NEIGHBOURS, len(known))
    voters = KNeighborsClassifier(count, metric="cosine", weights=lambda distance: np.exp(-distance / _TEMPERATURE))
    with sklearn.config_context(working_memory=64):  # MB
        return float(voters.fit(known, train.labels).score(queries, valid.labels))


def effective_rank(features: np.ndarray) -> float:
    """exp(entropy) of the centred features' singular values (RankMe): near 1 after a collapse."""
    values = np.linalg.svd(features - features.mean(0), compute_uv=False) + 1e-12
    shares = values / values.sum()
    return float(np.exp(-np.sum(shares * np.log(shares)))) if values[0] > 1e-6 else 1.0


def _extract(images: Images, describe: Describe) -> Labelled:
    parts = [(describe(batch), batch["label"]) for batch in images.batches()]
    return Labelled(*map(np.concatenate, zip(*parts, strict=True)))


def probe_metrics(task: VisionTask, model: VisionModel, baselines: bool) -> dict[str, Any]:
    """Fits on the training split, unaugmented, and scores on validation.

    `baselines` adds the probe after each number of steps, on raw pixels, and on the untrained encoder.
    """
    config = task.config

    def summaries(model: VisionModel, steps: int | None = None) -> Describe:
        return lambda batch: np.asarray(model._features(batch, steps).summary)

    valid = _extract(task.valid_images, summaries(model))
    metrics: dict[str, Any] = {"effective_rank": effective_rank(valid.features)}
    if not task.source.classes:
        return metrics
    if config.mode.type == "classify":
        metrics["confusion"] = confusion.count(model, task.valid_images)
    splits = (Images(task.source.train, config.validation_framing, config.dataset), task.valid_images)
    fitted = set(splits[0].keys)  # of a folder that is scored whole, the probes fit on some and score the others
    new = np.array([key not in fitted for key in splits[1].keys] or [True] * len(splits[1]))
    if not new.any():
        return metrics
    train, valid = _extract(splits[0], summaries(model)), Labelled(valid.features[new], valid.labels[new])
    metrics |= {} if new.all() else {"probes_scored": int(new.sum())}
    metrics |= {"linear_probe": ridge_accuracy(train, valid), "knn": knn_accuracy(train, valid)}
    if not baselines:
        return metrics

    def probe(describe: Describe, splits: Sequence[Images] = splits) -> float:
        train, (features, labels) = (_extract(images, describe) for images in splits)
        return ridge_accuracy(train, Labelled(features[new], labels[new]))

    fresh: Variables = jax.jit(task.init)(jax.random.key(config.seed))
    stride = -(-config.vision.image_size // 64)  # keeps the regression on pixels within memory
    return metrics | {
        "linear_probe_by_steps": {
            steps: probe(summaries(model, steps))
            for steps in range(config.mode.type == "saccade", model.steps + 3)
            if steps <= model._most_steps
        },
        "linear_probe_untrained": probe(summaries(type(model)(config, fresh, 0))),
        "linear_probe_pixels": probe(
            lambda batch: batch["image"][:, ::stride, ::stride].reshape(len(batch["image"]), -1).astype(np.float32),
            [Images(listing, config.centre, config.dataset) for listing in task.source[:2]],
        ),
    }
