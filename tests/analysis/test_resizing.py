import jax
import numpy as np
import pytest

import bdh
from bdh.cli import main
from bdh.language.tokenizers import ByteTokenizer
from bdh.runs import exchange
from bdh.runs.configs import compose
from bdh.training.lineage import Lineage
from bdh.training.run_folder import RunFolder
from tests.helpers import TEXT, TINY, assert_close, assert_identical

pytestmark = pytest.mark.thorough

MODELS = {
    "rope": {"rotary_embedding": "rope_alibi"},
    "variant": {"rotary_embedding": "alibi", "memory": "delta", "decay": "learned", "share_weights": False},
}
SAMPLE = TEXT[:80]


def write_run(model, edit=lambda layer: None):
    config = compose([TINY, {"model": {"n_layer": 2, "vocab_size": 256, **model}, "dataset.tokenizer.type": "byte"}])
    variables = jax.tree.map(np.array, jax.jit(bdh.BDH(config.model).init)(jax.random.key(0), np.zeros((1, 1), int)))
    variables["params"] = jax.tree.map(lambda w: 10 * w if abs(w).max() < 0.2 else w, variables["params"])
    edit(variables["params"]["layer"])
    exchange.write_run(RunFolder("run"), config, variables, ByteTokenizer(), Lineage())
    return bdh.load("run")


@pytest.mark.parametrize("name", MODELS)
def test_growing_keeps_the_logits_and_the_old_frequencies(name):
    small = write_run(MODELS[name] | {"shifted_heads": 1})
    assert main(["grow", "run", "--multiplier=5", "--workdir=large"]) == 0
    large = bdh.load("large")
    assert large.model.config.neurons == 40
    assert_close(large.score(SAMPLE).losses, small.score(SAMPLE).losses)
    old, new = (lm.variables["constants"]["layer"]["frequencies"] for lm in (small, large))
    assert_identical(new[:16], old)


def test_new_neurons_come_alive_in_training():
    write_run(MODELS["rope"])
    bdh.grow("run", "large", 4)
    changes = {"training": {"init_from": "large", "max_iters": 30, "eval_frequency": 0}}
    bdh.train(bdh.load_config({key: TINY[key] for key in TINY if key != "model"}, changes), "tuned")
    lm = bdh.load("tuned")
    peaks = bdh.analysis.read(lm, SAMPLE).peaks[:, 0].reshape(2, 2, 16)  # head, old or new, neuron
    assert np.median(peaks[:, 1]) > 0.2 * np.median(peaks[:, 0])
    layer = lm.variables["params"]["layer"]
    assert abs(layer["decoder"][:, 16:]).mean() > 0.005
    assert abs(layer["encoder"][..., 16:] - layer["encoder"][..., :16]).mean() > 0.005


@pytest.mark.parametrize("name", MODELS)
def test_pruning_takes_the_silent_neurons_and_keeps_the_logits(name):
    def silence(layer):  # under RoPE the same pairs of each head, and otherwise any
        for own in [layer] if name == "rope" else layer.values():
            own["encoder"][0, :, 2:10] = 0
            own["encoder"][1, :, slice(2, 10) if name == "rope" else slice(1, None, 2)] = 0

    large = write_run(MODELS[name], silence)
    small = bdh.load(bdh.prune("run", "small", text=SAMPLE))
    assert small.model.config.neurons == 8
    assert_close(small.score(TEXT[100:180]).losses, large.score(TEXT[100:180]).losses)


def test_what_cannot_be_resized():
    write_run(MODELS["rope"] | {"relu_threshold": 0.01})
    for call, message in [
        (lambda: bdh.grow("run", "new", 2), "above the run's 2"),
        (lambda: bdh.grow("run", "new", 4), "relu_threshold"),
        (lambda: bdh.grow("run", "run", 4), "already holds a run"),
        (lambda: bdh.prune("run", "new", text=SAMPLE), "too few for a smaller model"),
    ]:
        with pytest.raises(bdh.Error, match=message):
            call()
