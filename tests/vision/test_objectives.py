import json
import os
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
from PIL import Image

import bdh
from bdh.cli import main
from bdh.runs.configs import compose
from bdh.runs.preparation import write_teacher_features
from bdh.vision.encoder import Encoder, Mode, Projection, Rollout
from bdh.vision.objectives.distill import DistillTask
from bdh.vision.objectives.mae import Inpainter
from bdh.vision.saccade.task import SaccadeTask
from tests.helpers import TINY_SACCADE, TINY_VISION, assert_close, assert_identical, write_teacher
from tests.training.test_loop import Signal

pytestmark = pytest.mark.thorough


def vision(changes):
    return bdh.load_config(TINY_VISION, changes)


def test_a_masked_autoencoder_learns_draws_embeds_and_evaluates(capsys):
    Path("tiny.json").write_text(json.dumps(TINY_VISION))
    flags = ["--config.training.max_iters=60", "--config.training.eval_frequency=0", "--config.mode.cross_view"]
    assert main(["vision", "-c", "tiny.json", "--workdir=run", *flags]) == 0
    history = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    epochs = [record["loss"] for record in history if record["split"] == "train_epoch"]
    assert np.mean(epochs[-3:]) < 0.9 * epochs[0]
    assert sorted(os.listdir("run/samples")) == [
        f"{name}-0000060.png" for name in ("features", "reconstructions", "views")
    ]

    model, pixels = bdh.load("run"), np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels[0]).save("first.png")
    features = model.embed(pixels)
    assert (features.shape, model.embed(pixels, patches=True).shape) == ((2, 8), (2, 2, 2, 8))
    assert_identical(model.embed(pixels / 255), features)
    assert_identical(model.embed(["first.png", Image.fromarray(pixels[1])]), features)
    assert not np.allclose(model.embed(pixels, steps=0), features)
    with pytest.raises(bdh.Error, match=r"must lie in \[0, 1\]"):
        model.embed(pixels.astype(float))
    with pytest.raises(bdh.Error, match="channels last"):
        model.embed(pixels.transpose(0, 3, 1, 2))

    capsys.readouterr()
    assert (
        main(
            [
                "evaluate",
                "--workdir=run",
                "--baselines",
                "--config.runtime.mesh.data=1",
                "--config.runtime.mesh.neuron=1",
            ]
        )
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["psnr"] == history[-1]["psnr"]  # the masks are fixed
    assert report["linear_probe_by_steps"]["1"] == report["linear_probe"]
    assert {"knn", "linear_probe_pixels", "linear_probe_untrained", "effective_rank"} < set(report)
    assert main(["generate", "--workdir=run"]) == 2


def test_masked_pixels_cannot_leak_through_the_stem():
    config = compose([TINY_VISION, {"vision.patch_embed_mode": "conv"}])

    class Whole(nn.Module):
        @nn.compact
        def __call__(self, images):
            masks = jnp.array([[True, False], [False, False]])[None, ..., None]
            return Inpainter(config)(Encoder(config.vision), images, masks, Mode(Rollout.of(1))).summary

    rng = np.random.default_rng(0)
    images = rng.random((1, 16, 16, 3), np.float32)
    variables = jax.tree.map(
        lambda leaf: rng.normal(0, 0.3, leaf.shape), jax.eval_shape(Whole().init, jax.random.key(0), images)
    )
    influence = np.abs(jax.jit(jax.grad(lambda images: Whole().apply(variables, images)[0, 0]))(images))[0]
    assert influence[:8, :8].max() == 0 < influence[8:].max()


LEJEPA = {
    "mode": {"type": "lejepa", "local_views": 1, "local_size": 8, "recon_weight": 0.5, "sigreg_directions": 8},
    "vision": {
        "projection_batch_norm": True,
        "projection_hidden_dim": 8,
        "projection_dim": 4,
        "dropout": 0.1,
        "steps": 2,
    },
    "training": {"rollout_min_steps": 1, "eval_frequency": 3},
}


@pytest.mark.slow
def test_lejepa_resumes_exactly_and_its_batch_statistics_span_devices():
    unbroken = bdh.train(vision(LEJEPA), "unbroken")
    with pytest.raises(KeyboardInterrupt):
        bdh.train(vision(LEJEPA), "broken", sinks=[Signal(3)])
    assert_identical(bdh.train(vision(LEJEPA), "broken").state, unbroken.state)
    assert np.abs(unbroken.state.variables["batch_stats"]["projection"]["BatchNorm_0"]["mean"]).max() > 0
    meshed = bdh.train(vision({**LEJEPA, "runtime.mesh": {"data": 2, "neuron": 2}}), "meshed")
    losses = [[record["loss"] for record in run.history if record["split"] == "train"] for run in (meshed, unbroken)]
    assert_close(*map(np.array, losses))


@pytest.fixture
def teacher():
    write_teacher()
    options = {"name": "teacher", "image_size": 16, "features_dir": "features"}
    changes = {"mode": {"type": "distill", "teacher": options, "loss.rel_weight": 0.1}, "vision.projection_dim": 12}
    Path("distill.json").write_text(json.dumps(vision(changes).to_dict()))


def test_stored_features_are_the_teachers_and_follow_a_flip(teacher, capsys):
    stored = ["-c", "distill.json", "--config.mode.teacher.type=features"]
    assert main(["vision", *stored]) == 2
    assert "bdh features" in capsys.readouterr().err
    assert main(["features", *stored]) == 0

    def targets(kind, train):
        flip = {"augment": {"min_scale": 1, "max_aspect": 1, "flip_prob": 1}, "mode.teacher.type": kind}
        task = DistillTask(compose(["distill.json", flip]))
        context = bdh.Context(jnp.array(0), jax.random.key(0), train, jnp.arange(24))
        return jax.jit(lambda batch: task.prepare(task.frozen(), batch, context))(task.train_data().batch(24)[0])

    live, flipped = targets("model", False), targets("features", True)
    assert_close(np.fromfile("features/train_patch.bin", "<f4").reshape(24, 2, 2, 12), live["patches"])
    assert_close(
        flipped, {"cls": live["cls"], "image": live["image"][:, :, ::-1], "patches": live["patches"][:, :, ::-1]}
    )
    os.truncate("features/val_cls.bin", 100)
    assert main(["vision", *stored]) == 2
    assert "val_cls.bin has 100 bytes, but 24 × 12 float32 values need 1,152" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_summaries_alone_are_stored_and_teach_the_same(teacher):
    terms = {"patch_mse_weight": 0, "rel_weight": 0, "cls_mse_weight": 1}
    stored = ["distill.json", {"mode": {"teacher.type": "features", "loss": terms}}]
    with pytest.raises(bdh.Error, match="without terms on patches"):
        compose([*stored, {"mode.teacher.patches": False, "mode.loss.rel_weight": 1}])

    def loss(patches):
        sources = [*stored, {"mode.teacher.patches": patches}]
        assert len(write_teacher_features(sources)) == (4 if patches else 2)
        task, key = DistillTask(compose(sources)), jax.random.key(0)
        context, batch = bdh.Context(jnp.array(0), key, False, jnp.arange(5)), task.valid_data().batch(5)[0]
        return jax.jit(lambda: task._apply(task.init(key), batch, context)[0].loss)()

    assert_close(loss(False), loss(True))


def test_distillation_learns_and_saves_no_teacher(teacher):
    run = bdh.train(bdh.load_config("distill.json", {"training.max_iters": 15}), "run")
    assert run.metrics["valid"]["loss"] < 0.6 * run.history[0]["loss"]
    assert list(run.state.variables) == ["params"]
    assert np.abs(run.state.params["probe"]["kernel"]).max() > 0
    with pytest.raises(bdh.Error, match="must be the teacher's width, 12"):
        bdh.train(bdh.load_config("distill.json", {"vision.projection_dim": 16}))


def test_a_saccade_model_distils_the_stored_summaries():
    write_teacher()
    teacher = {"type": "features", "name": "teacher", "image_size": 16, "features_dir": "features"}
    mode = {"teacher": teacher, "distill_weight": 2.0, "pixel_weight": 0, "classify_weight": 0, "num_glimpses": 1}
    sources = [*TINY_SACCADE, {"mode": mode, "vision.projection_dim": 12}]
    assert [path.name for path in write_teacher_features(sources)] == ["train_cls.bin", "val_cls.bin"]
    task, key = SaccadeTask(compose(sources)), jax.random.key(0)
    variables, batch = jax.jit(task.init)(key), task.valid_data().batch(5)[0]
    result = jax.jit(lambda: task._apply(variables, batch, bdh.Context(jnp.array(0), key, False, jnp.arange(5)))[0])()

    head = {"params": variables["params"]["distillation"]}
    ours = Projection(task.config.vision).apply(head, result.summary[:, None], Mode(Rollout.of(0)))[:, 0]
    theirs = np.fromfile("features/val_cls.bin", "<f4").reshape(-1, 12)[batch["index"]]
    assert_close(result.loss, 2 * np.mean(list(map(scipy.spatial.distance.cosine, np.asarray(ours), theirs))))
