"""Every number and picture that experiments/paper publishes, recomputed in NumPy from the weights of its runs."""

import gzip
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import sacrebleu
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats

import bdh
from tests import numpy_bdh
from tests.helpers import ROOT, assert_close
from tests.language.test_synthetic import SMALL

pytestmark = pytest.mark.slow

SCRIPTS = ROOT / "experiments/paper"
LAYERS, SLOPES, NEURONS = 2, [0.3, 0.05], 16  # of --size=test; neurons a head
PHRASES = {  # the languages differ in length, and in their bytes a character
    "en": ["Dogs run", "cats in the water", "old guitars", "men eat hotdogs"],
    "de": ["Hunde läufig", "Kätzchen im Wasser", "alte Gitarren", "Männer essen"],
    "fr": ["chiens pressés", "chats à l'eau", "guitares usées", "hommes à table"],
    "cs": ["psi běží", "kočky ve vodě", "staré kytary", "muži jedí"],
}
LINES = {"train": range(80), "val": range(100, 116)}
BLUE, ORANGE = (31, 119, 180), (255, 127, 14)  # matplotlib's first two colours


def sentences(split, language):
    return [f"{line} {PHRASES[language][line % 4]}{'.' * (line % 3)}" for line in LINES[split]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the data, and under out/ the runs, which the scripts share."""
    folder = tmp_path_factory.mktemp("paper")
    for split in LINES:
        for language in PHRASES:
            text = "\n".join(sentences(split, language))
            (folder / f"{split}.{language}.gz").write_bytes(gzip.compress(text.encode()))
    return folder


@pytest.fixture
def script(request, folder, monkeypatch):
    """Runs the script that the test is named after: its `results`, its `figure` and its global `names`."""
    name, figures, save = request.node.name.removeprefix("test_"), {}, Figure.savefig

    def recording_save(figure, path, **options):
        figures[str(path)] = figure
        save(figure, path, **options)

    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(Figure, "savefig", recording_save)
    monkeypatch.setattr(sys, "argv", ["script", "--size=test", "--data=.", "--out=out"])
    names = runpy.run_path(str(SCRIPTS / f"{name}.py"))
    results = json.loads(Path(f"out/{name}.json").read_text())
    return SimpleNamespace(results=results, figure=figures.get(f"out/{name}.png"), names=names)


def weights(run):
    return numpy_bdh.weights_of(bdh.load(f"out/{run}"))


def stored_config(run):
    return json.loads(Path("out", run, "config.json").read_text())


def forward(models, text):
    return numpy_bdh.forward(models, list(text.encode()), n_layer=LAYERS, slopes=SLOPES)


def translation_loss(models, source, target, shift=0, end=""):
    """Mean nats of the translations' bytes. Line i has the source of line i + shift."""
    sources, nats = sentences("val", source), []
    for line, translation in enumerate(sentences("val", target)):
        text = f"<F:{source}>{sources[(line + shift) % len(sources)]}<T:{target}>{translation}{end}"
        scored = len((translation + end).encode())
        nats += list(numpy_bdh.surprise(forward(models, text).logits, list(text.encode()))[-scored:])
    return np.mean(nats)


def rounded(expected):
    """Equal to what is published with three decimals."""
    return pytest.approx(expected, abs=6e-4)


def assert_drawn(name, *colours):
    with Image.open(f"out/{name}.png") as picture:
        pixels = np.asarray(picture.convert("RGB"), int)
    for colour in colours:
        assert (np.abs(pixels - colour).max(-1) < 50).sum() > 100


def test_every_script_is_checked():
    assert {f"test_{path.stem}" for path in SCRIPTS.glob("*.py")} - set(globals()) == {"test_common"}


def test_graph(script):
    base = weights("base")
    matrix = np.einsum("hnd,gdm->hngm", base["decoder"], base["encoder"]).reshape(32, 32)
    assert list(script.results) == [f"{degree} edges a neuron" for degree in (2, 4, 8)]
    for degree, published in zip((2, 4, 8), script.results.values(), strict=True):
        threshold = np.sort(matrix, None)[-32 * degree]
        edges = matrix >= threshold
        assert published["threshold"] == rounded(threshold)
        assert published["largest degree in, out"] == [edges.sum(0).max(), edges.sum(1).max()]

        links = (edges | edges.T) & ~np.eye(32, dtype=bool)
        excess = links / links.sum() - np.outer(links.sum(0), links.sum(0)) / links.sum() ** 2
        partitions = [nx.community.louvain_communities(nx.from_numpy_array(links), seed=seed) for seed in range(30)]
        scores = [sum(excess[np.ix_(list(part), list(part))].sum() for part in parts) for parts in partitions]
        assert min(scores) - 0.005 < published["modularity"]["model"] < max(scores) + 0.005  # Louvain is random

    tails, bars = script.figure.axes
    edges = matrix >= np.sort(matrix, None)[-32 * 4]
    for line, degrees in zip(tails.lines[:2], (edges.sum(0), edges.sum(1)), strict=True):
        assert line.get_xydata().tolist() == [[k, np.mean(degrees >= k)] for k in range(1, degrees.max() + 1)]
    assert_close(tails.lines[2].get_ydata()[:2], 1 - np.exp(-4) * np.array([1, 5]))  # Poisson's tail, at a mean of 4
    modularity = script.results["4 edges a neuron"]["modularity"]
    assert [bar.get_height() for bar in bars.patches] == rounded(list(modularity.values()))
    assert_drawn("graph", BLUE, ORANGE)


def test_merging(script):
    base, french, czech = map(weights, ("base", "clone-fr", "clone-cs"))
    models = {"base (de)": [base], "clone (fr)": [french], "clone (cs)": [czech], "merged": [french, czech]}
    directions = [pair for other in ("de", "fr", "cs") for pair in ((other, "en"), ("en", other))]
    assert list(script.results) == list(models)
    for name, parents in models.items():
        expected = {f"{source} to {target}": translation_loss(parents, source, target) for source, target in directions}
        assert script.results[name] == rounded(expected)
    for language in ("fr", "cs"):
        config = stored_config(f"clone-{language}")
        assert (config["dataset"]["languages"], config["training"]["init_from"]) == (["en", language], "out/base")


def test_no_bptt(script):
    gaps = []
    for name, run in {"full": "base", "detached": "detached"}.items():
        assert stored_config(run)["model"]["detach_attention"] == (name == "detached")
        model = [weights(run)]
        for source, target in (("de", "en"), ("en", "de")):
            right, wrong = (translation_loss(model, source, target, shift) for shift in (0, 1))
            gaps.append(abs(right - wrong))
            published = script.results[name][f"{source} to {target}"]
            assert published == rounded({"right source": right, "wrong source": wrong})
    assert max(gaps) > 0.002  # or three decimals could not tell the sources apart


def test_scaling(script):
    # With 256 bytes, BDH has 3·n·16 + 2·256·16 parameters. A transformer has 2·12·d² + 2·256·d, and five gains.
    expected = {
        "bdh": {"base": 3 * 32 * 16 + 8192, "neurons-384": 3 * 384 * 16 + 8192},
        "transformer": {f"transformer-{n}": 24 * d**2 + 517 * d for n, d in ((32, 12), (384, 24))},
    }
    for name, runs in expected.items():
        for row, (run, parameters) in zip(script.results[name], runs.items(), strict=True):
            last = json.loads(Path("out", run, "metrics.jsonl").read_text().splitlines()[-1])
            assert (row["parameters"], row["tokens"], row["loss"]) == (parameters, 160 * 4 * 64, last["loss"])
            assert row.get("y_density") == last.get("y_density")

    *losses, densities = (
        {line.get_label(): line.get_xydata().tolist() for line in axes.lines} for axes in script.figure.axes
    )
    for drawn, cost in zip(losses, ("parameters", "flops"), strict=True):
        assert drawn == {name: [[row[cost], row["loss"]] for row in rows] for name, rows in script.results.items()}
    assert densities == {
        name: [[row["neurons"], row[f"{name}_density"]] for row in script.results["bdh"]] for name in "xy"
    }
    assert_drawn("scaling", BLUE, ORANGE)


def other_script(name, arguments, monkeypatch, capsys):
    """The JSON that a script in experiments/ prints last."""
    monkeypatch.setattr(sys, "argv", ["script", *arguments.split()])
    runpy.run_path(str(ROOT / "experiments" / name))
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.fixture
def translator(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(SCRIPTS)
    runpy.run_path(str(SCRIPTS / "common.py"))["Lab"]("test", "paper", 0, Path(), Path("out")).translator()
    return [weights("base")]


def test_the_translation_script(translator, monkeypatch, capsys):
    printed = other_script("translate.py", "out/base --source=val.de.gz --target=val.en.gz", monkeypatch, capsys)
    for name, shift in {"right": 0, "wrong": 1}.items():
        assert printed[f"nats a byte, {name} source"] == rounded(translation_loss(translator, "de", "en", shift, "\n"))
    translations = Path("out/base/translations.txt").read_text().splitlines()
    text = f"<F:de>{sentences('val', 'de')[0]}<T:en>{translations[0]}"
    greedy = forward(translator, text).logits.argmax(-1)[-len(translations[0].encode()) - 1 :]
    assert bytes(greedy.tolist()).decode() == translations[0] + "\n"
    assert printed["BLEU"] == round(sacrebleu.corpus_bleu(translations, [sentences("val", "en")]).score, 1)


def test_the_context_script(translator, monkeypatch, capsys):
    text = " ".join(sentences("val", "en"))[:150]
    Path("text.txt").write_text(text)
    printed = other_script("context.py", "out/base text.txt --lengths 33 64 --windows 2", monkeypatch, capsys)
    for length in (33, 64):
        windows = [text[end - length - 1 : end] for end in (65, 150)]
        nats = [numpy_bdh.surprise(forward(translator, each).logits, list(each.encode()))[-32:] for each in windows]
        assert printed[str(length)] == rounded(np.mean(nats))


def test_the_recall_map(monkeypatch, capsys):
    Path("small.json").write_text(json.dumps(SMALL))
    arguments = "small.json --workdir=out --models paper shifted --pairs 4 --distances 0 9"
    printed = other_script("recall_map.py", arguments, monkeypatch, capsys)["accuracy"]
    assert max(printed["paper"][0]) < 0.75
    assert printed["shifted"][0][0] > 0.9
    assert_drawn("recall", (8, 48, 107))  # the darkest blue


def test_sparsity(script):
    pairs = zip(sentences("val", "en"), sentences("val", "de"), strict=True)
    _, *activations = zip(
        *(forward([weights("base")], f"<F:en>{english}<T:de>{german}") for english, german in pairs), strict=True
    )
    x, y = (np.concatenate(each, 1) for each in activations)
    by_layer, along_text = script.figure.axes
    drawn = {line.get_label(): line.get_ydata() for line in by_layer.lines}
    for name, active in {"x": x > 0, "y": y > 0}.items():
        assert script.results[name]["all"] == rounded(active.mean())
        assert np.array(script.results[name]["by layer and head"]) == rounded(active.mean((1, 3)))
        assert drawn[name] == rounded(active.mean((1, 2, 3)))
    for line, active in zip(along_text.lines, y > 0, strict=True):
        bins = np.array_split(active, 128)
        assert line.get_ydata() == pytest.approx([each.mean() for each in bins], abs=0.01)
    assert_drawn("sparsity", BLUE, ORANGE)


def test_surprise(script):
    text = script.names["rounds"](65, seed=1)
    rounds = [text[first : first + 77] for first in range(0, len(text), 77)]
    assert all(each == "hatchlingwake" + each[13:21] * 8 for each in rounds)
    assert len(set(rounds)) == 65
    assert not any(each in Path("out/words.txt").read_text() for each in rounds)

    logits, _, y = forward([weights("surprise")], text)
    nats, density = numpy_bdh.surprise(logits, list(text.encode())), (y > 0).mean((2, 3))
    later, letter = np.arange(len(text)) >= 77, np.arange(len(text)) % 77
    saying = (letter - 13) // 8 + 1
    phases = {"warm-up": letter < 13, "memorizing": saying == 1, "repeating": saying >= 3}
    assert list(script.results) == list(phases)
    for name, within in phases.items():
        assert script.results[name]["nats"] == rounded(nats[later & within].mean())
        assert script.results[name]["y by layer"] == rounded(density[:, later & within].mean(1))

    above, below = script.figure.axes
    for line, values in zip([*above.lines, *below.lines], [*density, nats], strict=True):
        assert line.get_ydata() == pytest.approx([values[later & (letter == at)].mean() for at in range(77)], abs=2e-3)
    assert_drawn("surprise", BLUE, ORANGE)


def synapse_trace(model, text, layer, pre, post):
    _, x, y = forward(model, text)
    (head, neuron), older = divmod(post, NEURONS), numpy_bdh.rope_matrix(-1, NEURONS)
    row, trace = np.zeros(NEURONS), []
    for key, value in zip(x[layer, :, head], y[layer - 1].reshape(-1, 32)[:, pre], strict=True):
        row = np.exp(-SLOPES[head]) * older @ row + value * key
        trace.append(row[neuron])
    return np.float32(trace)  # equal prefixes then tie exactly


def test_synapses(script):
    model, english = [weights("base")], sentences("val", "en")
    example = script.names["example"]
    assert list(script.results) == ["dog", "water", "music"]
    for phrase, ((name, published), axes) in enumerate(zip(script.results.items(), script.figure.axes, strict=True)):
        concept, contrast = range(phrase, len(english), 4), []
        for line in concept:
            free = [other for other in range(len(english)) if other not in (*concept, *contrast)]
            contrast.append(free[np.argmin([abs(len(english[other]) - len(english[line])) for other in free])])
        for language in ("en", "de"):
            texts = [f"<F:{language}>{sentence}" for sentence in sentences("val", language)]
            peaks = np.array([synapse_trace(model, text, **published["synapse"]).max() for text in texts])
            high, low = peaks[concept], peaks[contrast]
            u = (high[:, None] > low).sum() + (high[:, None] == low).sum() / 2
            p = stats.mannwhitneyu(high, low, alternative="greater").pvalue
            assert published[language] == pytest.approx({"u": u, "pairs": 16, "p": p})
        assert published["en"]["u"] >= 14  # chance is 8

        trace, outline = synapse_trace(model, example, **published["synapse"]), axes.collections[0].get_paths()[0]
        assert axes.get_title("right") == name
        corners = outline.vertices
        for token, value in enumerate(trace):
            heights = corners[np.abs(corners[:, 0] - token) <= 0.5, 1]
            assert np.abs(heights - value).min() <= 1e-3 * np.abs(trace).max()
    assert_drawn("synapses", (76, 146, 195))  # blue at 80% on white
