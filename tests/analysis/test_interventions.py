"""Changing a loaded model's activations, state and weights, and freezing parts of one that trains."""

import shutil

import jax
import numpy as np
import pytest

import bdh
from tests.helpers import DATA, TINY, assert_close, assert_identical, tiny
from tests.training.regression import Regression

pytestmark = pytest.mark.thorough

HERE = [{"runtime": TINY["runtime"]}]
TEXT = "3 dragons hatch"


@pytest.fixture
def lm(_language_run):
    return bdh.load(shutil.copytree(_language_run, "run"))


def silence(name, round, values):
    """The second head, whose neurons come last."""
    return values.at[..., 16:].set(0) if name == "y" else values


def test_silencing_neurons_is_zeroing_their_decoder_rows_in_every_use(lm):
    cut = bdh.load("run")
    cut.variables["params"]["layer"]["decoder"] = cut.variables["params"]["layer"]["decoder"].at[1].set(0)
    assert abs(cut.score(TEXT).loss - lm.score(TEXT).loss) > 1e-3
    assert_close(lm.score(TEXT, edit=silence).losses, cut.score(TEXT).losses)
    assert lm.generate(TEXT, 40, edit=silence) == cut.generate(TEXT, 40) != lm.generate(TEXT, 40)
    reading = bdh.analysis.read(lm, TEXT, edit=silence)
    assert_close(reading.surprise[1:], cut.score(TEXT).losses)
    assert reading.y_density[..., 0].any() and not reading.y_density[..., 1].any()

    loss = bdh.evaluate(cut, sources=HERE)["loss"]
    assert bdh.evaluate("run", sources=HERE, edit=silence)["loss"] == pytest.approx(loss, rel=1e-5)
    assert bdh.evaluate(lm, sources=HERE)["loss"] != pytest.approx(loss, rel=1e-4)
    for place in ("saved", "saved.safetensors"):
        assert_identical(bdh.load(bdh.save(cut, place)).variables, cut.variables)
    with pytest.raises(bdh.Error, match="already holds a run"):
        bdh.save(cut, "run")
    cut.variables["params"]["embed"] = np.zeros(3)
    with pytest.raises(bdh.Error, match=r"params.embed has the shape \(3,\)"):
        bdh.save(cut, "other")


def test_an_edit_chooses_rounds_and_reads_its_globals_anew(lm):
    def edit(name, round, values):
        return values * (round != chosen)

    for chosen in (0, 1):
        density = bdh.analysis.read(lm, TEXT, edit=edit).x_density
        assert density[1 - chosen].any() and not density[chosen].any()
    with pytest.raises(bdh.Error, match="the shape that it is given"):
        lm.score(TEXT, edit=lambda name, round, values: values[0])
    with pytest.raises(bdh.Error, match="this one has none"):
        bdh.load(DATA / "format_1" / "transformer").score(TEXT, edit=edit)


def test_a_state_shows_its_synapses_and_may_have_others(lm):
    state, other = lm.read(TEXT), lm.read("7 dragons catch")
    _, expected = lm.model.apply(lm.variables, lm.tokenizer.encode(TEXT)[None, :-1])
    assert_close(state.rho, expected.rho)
    swapped = state.replace(rho=np.asarray(other.rho, float))
    assert lm.generate(" from", 20, state=swapped) == lm.generate(" from", 20, state=other)
    assert (
        lm.score(" from", state=swapped).loss
        == lm.score(" from", state=other).loss
        != lm.score(" from", state=state).loss
    )
    with pytest.raises(bdh.Error, match="rho must have the shape"):
        state.replace(rho=state.rho[0])
    lm.variables = jax.tree.map(lambda leaf: 2 * leaf, lm.variables)
    with pytest.raises(bdh.Error, match="this model's read"):
        lm.score(" from", state=state)


def test_a_vision_model_is_edited_changed_and_saved_too():
    shutil.copytree(DATA / "format_1", ".", dirs_exist_ok=True)
    model = bdh.load("mae")
    model.variables["params"]["layer"]["decoder"] *= 0
    changed, silenced = (
        bdh.evaluate(model, sources=HERE),
        bdh.evaluate("mae", sources=HERE, edit=lambda *given: 0 * given[2]),
    )
    assert changed["loss"] == pytest.approx(silenced["loss"], rel=1e-5)
    assert (
        bdh.evaluate(bdh.save(model, "saved"), sources=HERE)["loss"]
        == changed["loss"]
        != bdh.evaluate("mae", sources=HERE)["loss"]
    )


def test_frozen_parts_keep_their_values_and_the_log_counts_the_rest(lm, capsys):
    changes = {"init_from": "run", "freeze": ["embed", "layer/enc*"], "max_iters": 2}
    run = bdh.train(bdh.load_config("run/config.json", {"training": changes}))
    same = jax.tree.map(np.array_equal, run.state.params, lm.variables["params"])
    assert same == {"embed": True, "lm_head": False, "layer": {"encoder": True, "encoder_v": True, "decoder": False}}
    assert f"{2 * 16 * 256 + 3 * 512:,} parameters, of which {16 * 256 + 512:,} train" in capsys.readouterr().err
    with pytest.raises(bdh.Error, match="encoder is none of embed, layer/decoder"):
        bdh.train(tiny({"training.freeze": "encoder"}))
    with pytest.raises(bdh.Error, match="leaves nothing to train"):
        bdh.train({"training.freeze": "*"}, task=Regression())
