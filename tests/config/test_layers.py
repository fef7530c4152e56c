import functools
import json
from pathlib import Path

import pytest

import bdh
from bdh.config.files import preset_names
from bdh.config.values import Text
from bdh.runs.configs import compose


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_loads_by_name_and_survives_json(name):
    config = bdh.load_config(name)
    reasons = name.startswith(("sudoku", "maze"))
    assert config.kind == ("vision" if name.startswith("vision/") else "reasoning" if reasons else "language")
    Path("stored.json").write_text(json.dumps(config.to_dict()))
    assert bdh.load_config("stored.json").to_dict() == config.to_dict()


def test_layers_apply_in_order_and_tables_merge(monkeypatch):
    Path("a.toml").write_text("[model]\nn_layer = 2\nn_head = 2\n[runtime]\ntasks_max = 5\nbackend = 'tpu'")
    Path("b.py").write_text("def get_config():\n    return {'model': {'n_layer': 3}}")
    monkeypatch.setenv("BDH_TASKS_MAX", "7")
    monkeypatch.setenv("BDH_BACKEND", "cuda")
    config = bdh.load_config("a.toml", "b.py", {"runtime.backend": "cpu"})
    assert (config.model.n_layer, config.model.n_head) == (3, 2)
    assert config.model.n_embd == bdh.load_config("base").model.n_embd != bdh.BDHConfig().n_embd
    assert (config.runtime.tasks_max, config.runtime.backend) == (7, "cpu")


def test_the_config_is_locked_but_for_the_task_table():
    config = bdh.load_config({"task.depth": Text("3"), "task": {"name": "mine"}})
    config.task.more = 1
    assert config.task.to_dict() == {"depth": 3, "name": "mine", "more": 1}
    with pytest.raises(AttributeError):
        config.model.n_layers = 3


def test_a_key_that_does_not_apply_keeps_its_value_is_not_used_and_is_reported(capsys):
    cosine = {"optimizer.lr_schedule": {"type": "cosine", "restart": True, "num_iters": 3, "warmup_steps": 2}}
    config = bdh.load_config(cosine, {"optimizer.lr_schedule": {"type": "linear", "final_lr": 0}})
    assert (config.optimizer.lr_schedule.restart, config.optimizer.lr_schedule.warmup_steps) == (True, 2)
    rate = bdh.make_schedule(config.optimizer, 10)
    assert [float(rate(step)) for step in (0, 4)] == pytest.approx([0.003, 0])
    notice = "optimizer.lr_schedule.restart=True is ignored: optimizer.lr_schedule.type is linear, not cosine"
    assert capsys.readouterr().err == f"warning: {notice}\n"


def test_a_key_is_reported_at_its_default_too_and_after_an_assignment(capsys):
    config = bdh.load_config({"dataset.copied": 8})
    assert "dataset.copied=8 is ignored" in capsys.readouterr().err
    config.dataset.path = "assigned.txt"
    assert compose([config]).dataset.path is None
    assert "dataset.path=assigned.txt is ignored: dataset.type is python_stdlib" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layers", "rate"),
    [
        ([{"lr_schedule.initial_lr": 0.1}, {"learning_rate": 0.2}], 0.2),
        ([{"learning_rate": 0.2}, {"lr_schedule.initial_lr": 0.1}], 0.1),
        ([{"learning_rate": 0.2, "lr_schedule.initial_lr": 0.1}], 0.1),
    ],
)
def test_the_later_of_two_rates_wins(layers, rate):
    config = bdh.load_config({"optimizer.lr_schedule.warmup_steps": 0}, *({"optimizer": layer} for layer in layers))
    assert float(bdh.make_schedule(config.optimizer, 10)(0)) == pytest.approx(rate)


def test_a_file_is_a_later_layer_than_the_preset_that_it_extends():
    Path("short.json").write_text('{"extends": "vision/cifar10", "training": {"max_iters": 5}}')
    training = compose(["short.json"]).training
    assert (training.epochs, training.max_iters) == (None, 5)


def nested(depth, wrap=lambda inner: {"a": inner}):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 1)


def test_tables_nest_up_to_the_limit():
    assert bdh.load_config({"task": nested(31)}, {"task": nested(31)}).task.to_dict() == nested(31)


def test_deeper_nesting_is_refused():
    Path("deep.json").write_text(json.dumps({"task": nested(40)}))
    endless = {}
    endless["a"] = endless
    lists = {"task.a": nested(2000, lambda inner: [inner])}
    for source in ("deep.json", {"task": endless}, {"task" + ".a" * 5000: 1}, lists, {"task.a": Text(str(nested(40)))}):
        with pytest.raises(bdh.Error, match="the limit is 32 levels"):
            bdh.load_config(source)


def test_one_clip_clears_the_other_and_max_iters_clears_epochs():
    config = bdh.load_config({"training.epochs": 3}, {"optimizer.grad_clip_value": 0.5, "training.max_iters": 9})
    assert (config.optimizer.grad_clip_norm, config.training.epochs) == (None, None)
    assert bdh.load_config({"training.epochs": 3, "training.max_iters": 9}).training.epochs == 3


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"model.n_layers": 2}, "unknown config key model.n_layers; did you mean model.n_layer?"),
        ({"batch_size": 2}, "did you mean training.batch_size?"),
        ({"trainig.max_iters": 2}, "did you mean training.max_iters?"),
        ({"training.lerning_rate": 2}, "did you mean optimizer.learning_rate?"),
        ({"optimizer.warmup": 2}, "did you mean optimizer.lr_schedule.warmup_steps?"),
        ({"training.Dropout": 0.1}, "did you mean model.dropout?"),
        ({"model.n_layer": 2.5}, "model.n_layer must be an integer, not 2.5"),
        ({"model.n_layer": True}, "model.n_layer must be an integer"),
        ({"model.n_layer": None}, "model.n_layer must be an integer"),
        ({"model.relu_threshold": float("nan")}, "model.relu_threshold must be finite"),
        ({"model.rotary_embedding": "sine"}, "one of rope, alibi, rope_alibi, pope"),
        ({"model.alibi_slopes": [1.0]}, "has 1 values, but model.n_head is 4"),
        ({"model": 3}, "model is a table"),
        ({"optimizer.lr_schedule.type": "linear"}, "final_lr is required"),
        ({"training.grad_accum_steps": 5}, "must divide training.batch_size"),
        ({"kind": "audio"}, "kind must be one of"),
    ],
)
def test_mistakes_name_their_key(layer, message):
    with pytest.raises(bdh.Error) as caught:
        bdh.load_config(layer)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "[model\n", "line 1"),
        ("a.json", "[1]", "must give a table"),
        ("a.py", "x = 1", "must define get_config"),
        ("a.py", "def get_config():\n    return 1 / 0", "ZeroDivisionError"),
        ("a.yaml", "a: 1", "must end in"),
        ("a.toml", "[model]\nwidth = 3", "unknown config key model.width"),
    ],
)
def test_a_bad_file_is_named(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(bdh.Error, match=f"{name}.*{message}"):
        bdh.load_config(name)


BURN_DRAGON = """
[dataset]
cache_dir = "data/plays"
type = "shakespeare"
[dataset.tokenizer]
type = "char"
vocab_path = "vocab.json"
[training]
max_iters = 30
epochs = 2
fast_train = false
[training.context_strategy]
type = "infinite"
[wgpu]
backend = "vulkan"
tasks_max = 9
memory = "exclusive"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_burn_dragons_keys_load_with_notices(encoding, newline, capsys):
    Path("burn.TOML").write_text(BURN_DRAGON, encoding, newline=newline)
    config = bdh.load_config("burn.TOML")
    assert config.optimizer.type == "adamw"
    assert (config.training.epochs, config.runtime.tasks_max, config.runtime.memory) == (2, 9, "exclusive")
    notices = capsys.readouterr().err.splitlines()
    keys = ["training.fast_train", "training.context_strategy", "wgpu.backend", "training.max_iters"]
    assert [line.removeprefix("warning: ").partition("=")[0] for line in notices] == keys


def test_burn_dragons_backends_and_variables(monkeypatch, capsys):
    config = bdh.load_config({"runtime.backend": "wgpu-no-fusion"})
    assert (config.runtime.backend, config.model.fused_kernels) == ("auto", False)
    for name, value in {"BDH_WGPU_TASKS_MAX": "3", "BDH_WGPU_BACKEND": "dx12", "BDH_MEMORY": "lots"}.items():
        monkeypatch.setenv(name, value)
    runtime = bdh.load_config().runtime
    assert (runtime.backend, runtime.tasks_max, runtime.memory) == ("auto", 3, "subslices")
    assert "BDH_MEMORY=lots" in capsys.readouterr().err
    monkeypatch.setenv("BDH_TASKS_MAX", "many")
    with pytest.raises(bdh.Error, match="BDH_TASKS_MAX"):
        bdh.load_config()
