"""Each analysis against its definition, worked out directly from the weights and the activations."""

import functools
import html.parser
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import bdh
from bdh.analysis import Synapse, graph
from bdh.cli import main
from bdh.language.tokenizers import ByteTokenizer
from bdh.language.trained import LanguageModel
from bdh.runs.configs import compose
from tests.helpers import TEXT, TINY, assert_close, official, tiny
from tests.numpy_bdh import rope_matrix

SAMPLE = TEXT[:150]  # more than two of the pieces that a text is read in
MARKUP = '</div><script>alert("1")</script> & <img src=x onerror=1> $\\frac$ 龍\x07'


@functools.cache
def untrained(scheme="rope_alibi", **more):
    config = compose([TINY, {"model": {"n_layer": 2, "rotary_embedding": scheme, "alibi_slopes": [0.3, 0.02], **more}}])
    variables = jax.jit(bdh.BDH(config.model).init)(jax.random.key(0), np.zeros((1, 1), int))
    variables = {**variables, "params": jax.tree.map(lambda w: 10 * w, variables["params"])}
    return LanguageModel(config, variables, ByteTokenizer(), 0)


@functools.cache
def inspected(scheme="rope_alibi"):
    lm = untrained(scheme)
    inspect = jax.jit(functools.partial(lm.model.apply, method="inspect"))
    return jax.device_get(inspect(lm.variables, lm.tokenizer.encode(SAMPLE)[None]))


def test_inspecting_changes_nothing_and_training_counts_the_same_neurons():
    lm, (logits, state, activity) = untrained(), inspected()
    apply = jax.jit(functools.partial(lm.model.apply, mutable="intermediates"))
    expected, sown = apply(lm.variables, lm.tokenizer.encode(SAMPLE)[None])
    assert_close((logits, state), expected)
    shares = np.stack([(each[0, :, 5::16] > 0).mean((0, 2)) for each in activity], -1)
    assert_close(sown["intermediates"]["layer"]["density"][0][0], shares)


def test_silencing_a_neurons_y_is_zeroing_its_row_of_the_decoder():
    lm, neuron = untrained(), 16 + 3
    tokens = lm.tokenizer.encode(SAMPLE)[None]

    def inspect(edit):
        return jax.jit(functools.partial(lm.model.apply, method="inspect", edit=edit))(lm.variables, tokens)

    logits, _, _ = inspect(lambda name, layer, values: values.at[..., neuron].set(0) if name == "y" else values)
    variables = jax.tree.map(np.array, lm.variables)
    variables["params"]["layer"]["decoder"][1, 3] = 0
    assert_close(logits, jax.jit(lm.model.apply)(variables, tokens)[0])
    assert np.abs(logits - inspected()[0]).max() > 0.01
    with pytest.raises(bdh.Error, match="edit must return"):
        inspect(lambda *_: None)


def test_reading_in_pieces_gives_the_whole_texts_figures():
    lm, (_, _, activity) = untrained(), inspected()
    reading = bdh.analysis.read(lm, SAMPLE)
    assert "".join(reading.tokens) == SAMPLE
    assert_close(reading.surprise[1:], lm.score(SAMPLE).losses)
    np.testing.assert_array_equal(reading.y_density, (activity.y[0] > 0).reshape(2, 150, 2, 16).mean(-1))
    [neuron] = reading.strongest(1)
    value, before, token = reading.contexts(neuron, width=150)[0]
    assert value == pytest.approx(activity.y[..., neuron].max(), rel=1e-4)
    assert before + token == SAMPLE[: activity.y[0, :, :, neuron].max(0).argmax() + 1]


def reference_sigma(scheme, x, y, direction=1):
    """Σ_{s≤t} γ^(t−s) · y_s ⊗ R_(s−t) x_s as (pre, post, t), from x and y (T, 32) of two heads."""
    slopes = np.repeat([0.3, 0.02], 16) * ("alibi" in scheme)
    x, y, sigma = x.astype(float), y.astype(float), np.zeros((32, 32, len(x)))
    for age in range(len(x)):
        if scheme == "pope":
            keys = np.log1p(np.exp(x)) * np.cos(age * np.tile(65536.0 ** (-np.arange(16) / 16), 2))
        else:
            rotation = np.kron(np.eye(2), rope_matrix(-direction * age * ("rope" in scheme), 16))
            keys = x @ rotation.T
        sigma[..., age:] += np.einsum("si,sj->ijs", y, np.exp(-slopes * age) * keys)[..., : len(x) - age]
    return sigma


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", ["rope", "rope_alibi", "alibi", "pope"])
def test_every_synapse_is_the_rotated_and_decayed_sum_of_outer_products(scheme):
    activity = inspected(scheme)[2]
    x, y = activity.x[0, 1], activity.y[0, 0]
    synapses = [Synapse(layer=1, pre=pre, post=post) for pre, post in np.ndindex(32, 32)]
    traces = bdh.analysis.synapse_traces(untrained(scheme), SAMPLE, synapses).reshape(32, 32, -1)
    expected = reference_sigma(scheme, x, y)
    assert_close(traces, expected)

    noticeable = 0.01 * np.abs(expected).max()
    assert (np.ptp(expected, axis=-1) > noticeable).mean() > 0.5
    if "rope" in scheme:  # the direction of rotation shows, in both neurons of a pair
        mirrored = np.abs(reference_sigma(scheme, x, y, direction=-1) - expected).max((0, 2))
        assert (mirrored[[0, 1, 16, 17]] > noticeable).all()


@pytest.mark.thorough
def test_a_shifted_heads_synapses_join_y_to_the_x_of_the_token_before():
    lm = untrained(shifted_heads=1)
    activity = lm.model.apply(lm.variables, lm.tokenizer.encode(SAMPLE)[None], method="inspect")[2]
    x, y = np.array(activity.x[0, 1]), np.asarray(activity.y[0, 0])
    x[:, 16:] = np.vstack([np.zeros(16), x[:-1, 16:]]) @ rope_matrix(-1, 16).T
    synapses = [Synapse(layer=1, pre=pre, post=post) for pre, post in np.ndindex(32, 32)]
    assert_close(
        bdh.analysis.synapse_traces(lm, SAMPLE, synapses).reshape(32, 32, -1), reference_sigma("rope_alibi", x, y)
    )


def test_without_shared_weights_the_graph_leads_from_one_layer_to_the_next():
    lm = untrained(share_weights=False, n_layer=3)
    weights = lm.variables["params"]["layer"]
    matrix = np.einsum("hnd,gdm->hngm", weights["layer_1"]["decoder"], weights["layer_2"]["encoder"]).reshape(32, 32)
    edges = bdh.analysis.neuron_graph(lm, threshold=0.2, layer=1).edges
    np.testing.assert_array_equal(edges, np.argwhere(matrix >= 0.2))
    with pytest.raises(bdh.Error, match="this model has 3"):
        bdh.analysis.neuron_graph(lm, layer=2)


def test_a_synapse_that_is_found_tells_held_out_sentences_apart():
    lm, rng = untrained(), np.random.default_rng(0)

    def sentences(word):
        return ["".join(rng.choice(list("ab"), 6)) + word for _ in range(8)]

    [synapse] = bdh.analysis.find_synapses(lm, sentences(" dragon"), sentences(" lizard"), count=1)
    test = bdh.analysis.compare_synapse(lm, synapse, sentences(" dragon"), sentences(" lizard"))
    assert test.u >= 60
    assert (test.pairs, test.p < 0.01) == (64, True)
    with pytest.raises(bdh.Error, match="non-empty list"):
        bdh.analysis.find_synapses(lm, "dragon", ["lizard"])
    with pytest.raises(bdh.Error, match="a layer from 1 to 1"):
        bdh.analysis.synapse_traces(lm, SAMPLE, [Synapse(0, 1, 1)])


def test_the_graph_in_blocks_is_the_thresholded_product(monkeypatch):
    monkeypatch.setattr(graph, "_BLOCK", 100)
    lm = untrained()
    weights = lm.variables["params"]["layer"]
    whole = np.einsum("hnd,gdm->hngm", weights["decoder"], weights["encoder"]).reshape(32, 32)
    found = bdh.analysis.neuron_graph(lm, degree=2)
    np.testing.assert_array_equal(found.edges, np.argwhere(whole >= np.sort(whole, None)[-64]))
    found = bdh.analysis.neuron_graph(lm, threshold=0.2)
    np.testing.assert_array_equal(found.in_degrees, (whole >= 0.2).sum(0))
    with pytest.raises(bdh.Error, match="keeps no edges"):
        bdh.analysis.neuron_graph(lm, threshold=99)


def test_modularity_of_two_separate_triangles_is_a_half():
    assert graph._modularity(np.array([[0, 1], [1, 2], [2, 0], [3, 4], [4, 5], [5, 3], [3, 3]]), 0) == 0.5


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def imported(folder):
    from safetensors.numpy import save_file

    save_file(official(), "model.safetensors")
    assert main(["import", "model.safetensors", "--n_layer=3", f"--workdir={folder}"]) == 0
    return folder


def test_the_report_of_an_imported_run_is_self_contained_and_keeps_markup_as_text(capsys):
    Path("text.txt").write_text(MARKUP, "utf-8")
    assert main(["analyze", f"--workdir={imported('<i>')}", "--text_file=text.txt"]) == 0
    page = Page(capsys.readouterr().out.splitlines()[-1])
    assert not page.tags & {"script", "i"}
    assert page.text.count(MARKUP[:-1]) == 2
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 3
    assert main(["analyze", "--workdir=<i>", "--text=a"]) == 2
    assert "at least two tokens" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_trained_run_logs_density_reports_its_validation_text_and_merges():
    run = bdh.train(tiny(), "run")
    assert all(0 < line["y_density"] < line["x_density"] < 1 for line in run.history)
    assert "From metrics.jsonl" in (text := Page(bdh.analyze("run")).text)
    assert TEXT[-40:] in text

    bdh.merge("run", "run", "twice")
    assert json.loads(Path("twice/config.json").read_text())["model"]["mlp_internal_dim_multiplier"] == 4
    tuned = bdh.train(tiny({"training.init_from": "twice", "model.mlp_internal_dim_multiplier": 4}), "tuned")
    assert tuned.metrics["valid"]["loss"] < run.metrics["valid"]["loss"]
    with pytest.raises(bdh.Error, match=r"cannot merge run and other: model.vocab_size is"):
        bdh.merge("run", imported("other"), "refused")
    assert not Path("refused").exists()


def test_a_trained_model_merged_with_itself_gives_its_own_logits():
    assert main(["merge", imported("one"), "one", "--workdir=two"]) == 0
    one, two = (
        jax.jit(lm.model.apply)(lm.variables, official("")["tokens"])[0] for lm in map(bdh.load, ("one", "two"))
    )
    assert_close(two, one, 0.01)
    assert main(["merge", "one", "one", "--workdir=two"]) == 2


def test_selective_neurons_are_chosen_on_one_half_and_measured_on_the_other():
    lm, halves = untrained(), (TEXT[:300], TEXT[300:600])
    inspect = jax.jit(functools.partial(lm.model.apply, method="inspect"))
    first, second = (
        np.asarray(inspect(lm.variables, lm.tokenizer.encode(half)[None])[2].y[0].max(0)) for half in halves
    )

    def marks(half, ending):
        return np.array([half[: end + 1].endswith(ending) for end in range(len(half))])

    endings = {halves[0][at : at + size] for at in range(298) for size in (1, 2, 3)}
    common = np.array([each for ending in endings if (each := marks(halves[0], ending)).sum() >= 6])
    found = bdh.analysis.selective_neurons(lm, TEXT[:600], count=4)
    best = np.corrcoef(common, first.T[first.any(0)])[: len(common), len(common) :].max()
    assert np.corrcoef(marks(halves[0], found[0].ending), first[:, found[0].neuron])[0, 1] == pytest.approx(best, 1e-4)
    assert len({each.neuron for each in found}) == len({each.ending for each in found}) == 4
    for each in found:
        y, marked = second[:, each.neuron], marks(halves[1], each.ending)
        figures = np.corrcoef(y, marked)[0, 1], y[marked].mean(), y[~marked].mean(), y.max()
        assert (each.correlation, each.there, each.elsewhere, each.examples[0][0]) == pytest.approx(figures, abs=1e-3)
        assert halves[1][: y.argmax() + 1].endswith("".join(each.examples[0][1:]))
    assert bdh.analysis.selective_neurons(lm, "ab") == []
