"""Options are checked where a module is built."""

import dataclasses

import jax.numpy as jnp
import pytest

import bdh
from bdh import logs
from bdh.layer.config import LayerConfig
from tests.layer.rules import Decaying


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
        ({"memory": "hebian"}, "one of hebbian, delta, softmax, file.py:Name or package.module:Name"),
        ({"block": Decaying}, "block must be a subclass of bdh.Block"),
        ({"block": "Highway"}, "block must be None, file.py:Name or package.module:Name"),
        ({"block": bdh.Block, "block_options": {"scale": 1}}, "block_options.scale is no field of Block; it has none"),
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


def test_the_layer_declares_every_option_with_its_default():
    declared = {field.name: field.default for field in dataclasses.fields(bdh.BDHLayer)}
    own = {"n_embd": dataclasses.MISSING, "n_layer": 1, "mlp_internal_dim_multiplier": 4, "dropout": 0.0}
    options = vars(LayerConfig()) | own
    assert {name: declared[name] for name in options} == options
