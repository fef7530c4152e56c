import csv
import html
import json
import os
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bdh
from bdh.analysis import vision_activity, vision_report
from bdh.cli import main
from bdh.runs.configs import compose
from bdh.runs.warm_start import inherited_variables
from bdh.training.run_folder import RunFolder
from bdh.training.trainer import Trainer
from bdh.vision import probes
from bdh.vision.objectives.classify import ClassifyTask, mixing_weights
from bdh.vision.saccade.task import SaccadeTask
from tests.helpers import DATA, TINY_SACCADE, TINY_VISION, assert_close, assert_identical

pytestmark = pytest.mark.thorough

COLOURS = {"$blue_": (20, 40, 220), "green": (30, 200, 40), "red": (220, 30, 30)}


def write_photos(folder, colours=COLOURS, count=10):
    rng = np.random.default_rng(count)
    for name, colour in colours.items():
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(rng.normal(colour, 20, (20, 24, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"{folder}/{name}/{index}.png")
    return {"dataset": {"type": "image_folder", "path": str(folder), "max_records": None, "train_split_ratio": 0.8}}


def classifier(*changes):
    return [TINY_VISION, {"mode.type": "classify", "vision.local_heads": 1}, *changes]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    changes = {"mode.cutmix": 1.0, "training.max_iters": 30, "optimizer.learning_rate": 0.05}
    bdh.train(bdh.load_config(*classifier(write_photos(folder / "photos"), changes)), folder / "run")
    return folder


def test_it_learns_names_its_classes_and_counts_its_confusions(trained, capsys):
    model = bdh.load(trained / "run")
    assert model.classes == list(COLOURS)
    chances = model.predict([np.full((9, 30, 3), colour, np.uint8) for colour in COLOURS.values()])
    assert chances.argmax(1).tolist() == [0, 1, 2]
    assert_close(chances.sum(1), np.ones(3))
    report = bdh.evaluate(trained / "run", sources=[{"runtime.mesh": {"data": 1, "neuron": 1}}])
    assert (report["accuracy"], report["top5_accuracy"]) == (1, 1)
    assert {true: list(row) for true, row in report["confusion"].items()} == {name: [name] for name in COLOURS}
    assert sum(sum(row.values()) for row in report["confusion"].values()) == report["scored"]
    assert (trained / "run/samples/confusion-0000030.png").exists()

    capsys.readouterr()
    assert main(["predict", str(photo := trained / "photos/red/3.png"), f"--workdir={trained / 'run'}"]) == 0
    assert capsys.readouterr().out == f"{photo}\tred\t{model.predict([photo])[0, 2]:.4f}\n"


def test_embed_writes_what_it_can_read_and_names_the_rest(trained, capsys):
    write_photos("new", count=25)
    Path("new/green/broken.jpg").write_bytes(b"not a picture")
    Path("new/notes.txt").write_text("Taken in May")
    assert main(["embed", "new", f"--workdir={trained / 'run'}", "--output=x.npz"]) == 0
    warnings = capsys.readouterr().err
    assert "broken.jpg" in warnings and "notes.txt" in warnings
    with np.load("x.npz") as stored:
        assert sorted(stored["paths"]) == sorted(map(str, Path("new").rglob("*.png")))
        assert_close(stored["features"], bdh.load(trained / "run").embed(stored["paths"].tolist()))
    assert main(["embed", "new/notes.txt", f"--workdir={trained / 'run'}", "--output=y.npz"]) == 2
    assert "no readable image" in capsys.readouterr().err and not Path("y.npz").exists()


def test_the_loss_is_the_cross_entropy_of_smoothed_and_mixed_labels(trained):
    still = {"augment": {"min_scale": 1, "max_aspect": 1.0, "flip_prob": 0}, "mode.label_smoothing": 0.3}
    task = ClassifyTask(compose([trained / "run/config.json", still]))
    model = bdh.load(trained / "run")
    variables = {"params": {"encoder": model.variables["params"], "classifier": model._readout}}
    white, black = np.full((4, 16, 16, 3), 255, np.uint8), np.zeros((4, 16, 16, 3), np.uint8)
    batch = {"image": black, "aspect": np.ones(4), "label": np.zeros(4, int)}
    batch |= {"other_image": white, "other_aspect": np.ones(4), "other_label": np.full(4, 2)}
    context = bdh.Context(jnp.array(0), jax.random.key(0), True, jnp.arange(4))
    result = jax.jit(lambda: task._apply(variables, batch, context)[0])()

    mixed = np.asarray(result.sheets["features"][0])
    white_share = mixed.mean((1, 2, 3))
    assert len(set(white_share)) > 2
    labels = 0.7 * np.stack([1 - white_share, 0 * white_share, white_share], 1) + 0.1
    assert_close(result.loss, -np.mean(np.sum(labels * np.log(model.predict(mixed)), 1)), 1e-3)


def test_mixup_is_even_with_betas_variance_and_cutmix_is_a_box():
    keys = jax.random.split(jax.random.key(0), 2000)
    even, boxes = (jax.jit(jax.vmap(lambda key, a=a: mixing_weights(key, 8, *a)))(keys) for a in ((0.5, 0), (0, 1.0)))
    assert np.ptp(even, (1, 2, 3)).max() == 0
    assert np.var(even) == pytest.approx(1 / (4 * (2 * 0.5 + 1)), rel=0.05)
    assert set(np.unique(boxes)) == {0, 1}
    assert np.array_equal(boxes, boxes.max(1, keepdims=True) * boxes.max(2, keepdims=True))


def test_fine_tuning_takes_the_encoder_to_other_classes_and_sizes(trained, capsys):
    others = write_photos("others", {"a": (0, 0, 0), "b": (120, 120, 120), "c": (250, 250, 250)})
    changes = {"init_from": str(trained / "run"), "freeze_encoder": True, "max_iters": 1, "shown_images": 0}
    run = bdh.train(bdh.load_config(*classifier(others, {"training": changes, "vision.image_size": 32})), "tuned")
    assert "Taken: encoder. Starting afresh: classifier" in capsys.readouterr().err
    before, after = bdh.load(trained / "run").variables["params"], run.state.params["encoder"]
    assert_identical([after["layer"], after["stem"]], [before["layer"], before["stem"]])
    first, last = np.asarray(before["positions"]["rows"])
    stretched = np.array([first, 0.75 * first + 0.25 * last, 0.25 * first + 0.75 * last, last])
    assert_close(after["positions"]["rows"], stretched)
    assert 0 < np.abs(run.state.params["classifier"]["kernel"]).max() < 0.011  # one step from zero


def test_a_released_encoder_keeps_its_own_shape_and_a_useless_source_is_named(capsys):
    source = {"training.init_from": str(DATA / "format_1" / "mae")}
    assert compose(["vision/classify"]).vision.local_heads == 4
    assert compose(["vision/classify", source]).vision == bdh.load(DATA / "format_1" / "mae")._config.vision
    config = compose([*TINY_SACCADE, source])
    inherited_variables(Trainer(SaccadeTask(config), config, jax.devices()[:1]))
    assert "nearly nothing" in capsys.readouterr().err


def test_one_class_is_refused():
    with pytest.raises(bdh.Error, match="at least two classes"):
        bdh.train(bdh.load_config(*classifier(write_photos("photos", {"red": COLOURS["red"]}))))


def test_the_probe_holds_no_array_of_images_by_classes():
    rng, labels = np.random.default_rng(0), np.arange(40_000) % 2000
    means = rng.standard_normal((2000, 32), np.float32)
    data = probes.Labelled(means[labels] / np.linalg.norm(means[labels], axis=1, keepdims=True), labels)
    tracemalloc.start()
    accuracy, (_, peak) = probes.ridge_accuracy(data, data), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert accuracy > 0.99
    assert peak < 40_000 * 2000 * 4 / 3


def test_the_probe_on_few_wide_images_is_ridge_regression_without_an_array_of_pixels_by_pixels():
    rng, labels = np.random.default_rng(0), np.arange(460) % 4
    pixels = (0.07 * rng.standard_normal((4, 4000))[labels] + rng.standard_normal((460, 4000))).astype(np.float32)
    train, valid = probes.Labelled(pixels[:60], labels[:60]), probes.Labelled(pixels[60:], labels[60:])
    tracemalloc.start()
    accuracy, (_, peak) = probes.ridge_accuracy(train, valid), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # The penalties on offer are all small beside 4,000 standardized pixels, so any of them gives this score.
    expected = make_pipeline(StandardScaler(), RidgeClassifier(alpha=1.0)).fit(*train).score(*valid)
    assert 0.4 < expected < 0.9
    assert accuracy == pytest.approx(expected, abs=0.005)
    assert peak < 4000 * 4000 * 4 / 2


def test_the_reports_attention_and_strongest_patches_follow_the_equations(trained):
    model = bdh.load(trained / "run")
    pictures = [
        Image.fromarray(each) for each in np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    ]
    found, layer = vision_activity.activities(model, pictures), model.variables["params"]["layer"]

    v = model.embed(pictures, steps=0, patches=True).reshape(3, 4, 8)
    x = np.maximum(v @ layer["encoder"][0], 0)
    weights = x @ x.swapaxes(1, 2) * np.exp(model.model.apply(model.variables, 2, 2, 0, method="biases")[0][0])
    weights /= weights.sum(-1, keepdims=True)
    a = weights @ v
    y = np.maximum((a - a.mean(-1, keepdims=True)) / a.std(-1, keepdims=True) @ layer["encoder_v"][0], 0) * x
    assert_close(np.stack([each.attention[0, 0].ravel() for each in found]), weights[:, 3], 1e-3)
    assert_close(np.stack([each.peaks for each in found]), y, 1e-3)
    assert found[0].x_density[0, 0] == np.mean(x[0] > 0)
    image, patch, neuron = np.unravel_index(y.argmax(), y.shape)
    assert next(iter(vision_report.strongest_patches(found).items()))[1][0] == (image, patch)
    assert next(iter(vision_report.strongest_patches(found))) == neuron


@pytest.mark.slow
def test_analyze_writes_a_page_for_patches_and_for_glimpses(trained, _saccade_run):
    for run in (trained / "run", _saccade_run):
        text = bdh.analyze(run).read_text()
        assert all(f"<h2>{title}</h2>" in text for title in ("Training", "Sparsity", "Strong neurons", "Attention"))
    assert json.loads((trained / "run/classes.json").read_text()) == list(COLOURS)


def test_the_best_classes_of_a_folder_as_csv_and_in_the_library(trained, capsys):
    Path("new").mkdir()
    for name, colour in zip(("=a,1", "b", "c"), COLOURS.values(), strict=True):
        Image.new("RGB", (9, 9), colour).save(f"new/{name}.png")
    model, folder = bdh.load(trained / "run"), Path("new").resolve()
    chances = model.predict(folder)
    os.chdir(folder)
    assert main(["predict", ".", f"--workdir={trained / 'run'}", "--top_k=2", "--format=CSV"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["path"], row["class_1"]) for row in rows] == list(
        zip(("'=a,1.png", "b.png", "c.png"), COLOURS, strict=True)
    )
    assert [float(row["probability_2"]) for row in rows] == pytest.approx(np.sort(chances)[:, -2], abs=1e-4)
    assert repr(model).startswith("<classify vision model of")


def test_the_report_has_the_classes_and_the_worst_mistakes(trained):
    model, pictures = bdh.load(trained / "run"), [Image.new("RGB", (9, 9), colour) for colour in COLOURS.values()]
    first, second, _ = COLOURS
    page = "".join(vision_report._classes(model, pictures, [first, second, first]))
    assert f"classes are {html.escape(', '.join(COLOURS))}. It gets 1 of" in page and "Worst mistakes" in page
    curves = bdh.analysis.plot_curves(list(RunFolder(trained / "run").history()))
    assert [axes.get_title() for axes in curves.axes if "accuracy" in axes.get_title()] == ["accuracy"]
