"""Over any preset, setting a key changes that key alone, or is refused."""

import functools
import typing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bdh
from bdh.config import to_dict
from bdh.config.files import preset_names
from bdh.config.layers import flatten
from bdh.config.options import walk
from bdh.layer import stock
from bdh.runs import configs
from bdh.runs.kinds import KINDS

ONE_CHOICE = [
    {"optimizer.grad_clip_norm", "optimizer.grad_clip_value"},
    {"training.epochs", "training.max_iters"},
    {"model.alibi_slopes", "model.memory_span"},
    {"optimizer.learning_rate", "optimizer.lr_schedule.initial_lr"},
]
EXAMPLES = {bool: [True, False], int: [1, 3, 8], float: [0.5, 2.0], type(None): [None]}


def values_of(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return list(arguments)
    if origin is tuple:
        return [(value,) * count for value in values_of(arguments[0])[:1] for count in (1, 4)]
    if origin is dict:
        return [{"rate": 0.5}]
    if kind is str or getattr(kind, "__supertype__", None) is str:
        return ["text"]
    return EXAMPLES.get(kind) or [
        value for each in arguments if not isinstance(each, list) for value in values_of(each)
    ]


@functools.cache
def settings_of(preset):
    schema = KINDS[kind := configs.stated([preset]).kind].schema
    own = [("model.memory", "tests.layer.rules:Decaying")] * (kind == "language")
    return own + [(key, value) for key, field, _ in walk(schema) for value in values_of(field.type)]


@functools.cache
def as_shipped(preset):
    return flatten(to_dict(configs.stated([preset])))


def check_changes_one_key(preset, key, value, capsys):
    before = as_shipped(preset)
    try:
        after = flatten(to_dict(configs.stated([preset, {key: value}])))
    except bdh.Error:
        return
    wanted = flatten({key: value})
    assert {name: after[name] for name in wanted} == wanted
    changed = {name for name in after if after[name] != before.get(name)}
    assert changed <= wanted.keys() | next((pair for pair in ONE_CHOICE if key in pair), set())

    said, used = capsys.readouterr().err, flatten(to_dict(configs.compose([preset, {key: value}])))
    for name in after:
        if used.get(name) != after[name] and not (name in ONE_CHOICE[1] | ONE_CHOICE[3] and name != key):
            assert any(line.startswith(f"warning: {name.removesuffix('.rate')}=") for line in said.splitlines()), name


@settings(max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_key_changes_alone_and_is_used_or_reported(capsys, data):
    preset = data.draw(st.sampled_from(preset_names()))
    check_changes_one_key(preset, *data.draw(st.sampled_from(settings_of(preset))), capsys)


@pytest.mark.thorough
@pytest.mark.parametrize("preset", preset_names())
def test_that_holds_for_every_key_and_each_choice_of_a_type(preset, capsys):
    last = dict(settings_of(preset)[::-1])
    choices = [(key, value) for key, value in settings_of(preset) if isinstance(value, str) and value != last[key]]
    for key, value in [*last.items(), *choices]:
        check_changes_one_key(preset, key, value, capsys)


@pytest.mark.parametrize(
    ("preset", "changes", "kept"),
    [
        ("shakespeare_best", {"model.rotary_embedding": "rope_alibi"}, {"model.share_weights": False}),
        ("shakespeare", {"model.n_head": 1}, {"model.shifted_heads": 1}),
        ("paper", {"optimizer.lr_schedule.type": "cosine"}, {"optimizer.lr_schedule.warmup_steps": 1000}),
        ("base", {"training.fast_train": True}, {"optimizer.type": "muon"}),
        ("vision/base", {"mode.type": "classify"}, {"vision.local_heads": 0}),
    ],
)
def test_an_ablation_keeps_the_rest(preset, changes, kept):
    config = bdh.load_config(preset, changes)
    assert {key: config[key] for key in kept} == kept


def test_a_batch_that_does_not_split_is_refused():
    with pytest.raises(bdh.Error, match=r"grad_accum_steps \(3\) must divide training.batch_size \(4\)"):
        bdh.load_config({"training.grad_accum_steps": 3})


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_reports_nothing_and_neither_does_its_whole_config(name, capsys):
    configs.compose([bdh.load_config(name)])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["base", "official", "paper", "large", "small"])
def test_the_baselines_have_the_papers_layer(name):
    assert stock.departures(configs.compose([name]).model) == []


def test_the_base_keeps_its_decay_and_the_accelerators_presets_theirs():
    assert configs.compose(["base"]).model.slopes == pytest.approx([1, 0.6, 0.13, 0.01], abs=0.005)
    assert configs.compose(["small"]).model.slopes == tuple(2 ** (-head / 4) for head in range(4))
    official = configs.compose(["official"])
    assert (official.model.slopes, float(bdh.make_schedule(official.optimizer, 10)(0))) == (None, pytest.approx(1e-3))
