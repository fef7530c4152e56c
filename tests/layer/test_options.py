"""Options are checked where a module is built, and only the parts that a path names reach it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh import logs
from bdh.language.stepping import Stepper, make_stepper
from bdh.layer import equations, planning, positions
from bdh.layer.accelerated import AcceleratedPath
from bdh.layer.chips import CHIPS
from bdh.layer.config import LayerOptions
from bdh.layer.general import GeneralPath
from bdh.layer.tuned import TunedPath
from tests.helpers import assert_close
from tests.layer.rules import Decaying

SMALL = {"vocab_size": 9, "n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 2}


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    logs._said.clear()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "casual"}, "attention must be one of causal, row_l1, softmax, not 'casual'"),
        ({"rotary_embedding": "yarn"}, "rotary_embedding must be one of"),
        ({"dropout": 1.5}, r"dropout must be in \[0, 1\)"),
        ({"n_head": 3}, "must divide the 64 neurons"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"alibi_slopes": (1.0,), "rotary_embedding": "alibi"}, "has 1 values"),
        ({"memory": "hebian"}, "one of hebbian, delta, file.py:Name or package.module:Name"),
        ({"memory": dict}, "must be a subclass of bdh.Memory"),
        ({"memory": Decaying, "memory_options": {"rat": 1}}, "memory_options.rat is no field of Decaying; it has rate"),
        ({"memory": Decaying(rate=1)}, "takes the class Decaying"),
        ({"memory": "delta", "detach_attention": True}, "detach_attention cannot serve memory=delta"),
        ({"decay": "learned", "alibi_slopes": (4, 1, 1, 1)}, "must be below 4"),
        ({"top_k": 17, "activation": "top_k"}, "the 16 neurons of a head"),
        ({"activation": jnp.sum}, "activation=sum must return an array of the shape"),
        ({"activation": "absent.py:f"}, "absent.py cannot be read"),
        ({"activation": "jax.nn:absent"}, "jax.nn defines no absent"),
    ],
)
def test_a_layer_is_checked_when_it_is_built(options, message):
    with pytest.raises(bdh.Error, match=message):
        bdh.BDHLayer(16, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bdh.BDHLayer(16, n_head=1, alibi_slopes=[0.5]), "alibi_slopes=(0.5,) is ignored: rope has no decay"),
        (lambda: bdh.BDHConfig(n_head=1, alibi_slopes=[0.5], rotary_embedding="pope"), "pope has no decay"),
        (lambda: bdh.BDHLayer(16, attention="softmax", block_size=4), "block_size=4 is ignored"),
        (lambda: bdh.BDHConfig(memory=Decaying, rotary_embedding="pope"), "Decaying owns its keys, positions"),
        (lambda: bdh.BDHLayer(16, memory=Decaying, decay="gated"), "decay=gated is ignored"),
        (lambda: bdh.BDHLayer(16, memory_options={"rate": 1}), "memory=hebbian is no rule of your own"),
        (lambda: bdh.BDHLayer(16, memory="delta", attention="softmax"), "memory=delta is ignored"),
        (lambda: bdh.BDHLayer(16, top_k=3), "top_k=3 is ignored: activation=relu is not top_k"),
    ],
)
def test_an_ignored_option_is_reported_once(build, message, capsys):
    build(), build()
    assert capsys.readouterr().err.count(message) == 1


def test_options_that_apply_are_not_reported(capsys):
    bdh.BDHConfig(n_head=1, alibi_slopes=[0.5], decay="gated"), bdh.load_config("paper"), bdh.load_config("vision/mae")
    assert capsys.readouterr().err == ""


def test_a_dtype_may_be_given_as_one():
    assert bdh.BDHLayer(16, dtype=jnp.bfloat16).clone(n_layer=2).dtype == "bfloat16"


def test_an_unknown_part_takes_the_general_path_with_one_line(capsys):
    model = bdh.BDH(bdh.BDHConfig(n_layer=1, **SMALL, activation=jnp.tanh))
    for length in (2, 3):
        jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, length), int))
    assert capsys.readouterr().err == "No fast path implements activation=tanh; taking the general path\n"
    assert planning.choose_path(LayerOptions(activation=jnp.tanh), CHIPS["h100"]) is GeneralPath
    assert type(make_stepper(model)) is Stepper
    assert planning.choose_path(bdh.BDHConfig(memory="delta", decay="gated"), CHIPS["h100"]) is TunedPath
    assert planning.choose_path(bdh.BDHConfig(), CHIPS["h100"]) is AcceleratedPath
    assert capsys.readouterr().err == ""


def test_a_new_position_scheme_never_runs_as_another(monkeypatch):
    monkeypatch.setitem(positions.SCHEMES, "cosine", positions.Scheme(lambda x, turn: x * turn.cos, decays=False))
    options = LayerOptions()
    object.__setattr__(options, "rotary_embedding", "cosine")  # as if it had been added to the names
    assert planning.choose_path(options, CHIPS["h100"]) is GeneralPath
    rotation = positions.Rotation(jnp.full(2, 0.5), jnp.ones(2))
    assert options.make_memory().scheme.keys(jnp.ones(2), rotation).tolist() == [0.5, 0.5]


@pytest.mark.thorough
def test_an_edit_to_the_equations_reaches_training_sampling_analysis_and_vision(monkeypatch):
    stock = equations.layer
    monkeypatch.setattr(equations, "layer", lambda *given: (out := stock(*given))._replace(v=0 * out.v + given[2]))
    config, tokens = bdh.BDHConfig(n_layer=2, **SMALL, relu_threshold=0.0123), np.array([[1, 2, 3]])
    model = bdh.BDH(config)
    variables = jax.jit(model.init)(jax.random.key(0), tokens)
    embedded = np.asarray(variables["params"]["embed"])[tokens]
    v = (embedded - embedded.mean(-1, keepdims=True)) / np.sqrt(embedded.var(-1, keepdims=True) + 1e-5)
    expected = v @ variables["params"]["lm_head"]  # with layers that change nothing

    general = bdh.BDH(dataclasses.replace(config, fused_kernels=False))
    half = bdh.BDH(dataclasses.replace(config, dtype="float16"))  # takes the accelerators' path
    assert_close(jax.jit(half.apply)(variables, tokens)[0], expected, 1e-2)
    for apply in (model.apply, general.apply, lambda *given: model.apply(*given, method="inspect")):
        assert_close(jax.jit(apply)(variables, tokens)[0], expected)
    stepper = make_stepper(model)
    _, picked = stepper.burst(
        stepper.arrange(variables, 1), model.initial_state(1), jnp.array([1]), 1, lambda _, z: jnp.int32(1e6 * z[:, 0])
    )
    assert int(picked[0, 0]) / 1e6 == pytest.approx(float(expected[0, 0, 0]), abs=1e-5)
    layer = bdh.BDHLayer(8, attention="row_l1", relu_threshold=0.0123)
    assert_close(jax.jit(layer.init_with_output)(jax.random.key(0), v)[0][0], v)
