import json
from pathlib import Path

import pytest

import bdh
from bdh.config.files import preset_names
from bdh.config.values import Text


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_loads_by_name_and_survives_json(name):
    config = bdh.load_config(name)
    assert config.kind == ("vision" if name.startswith("vision/") else "language")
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


def test_a_new_schedule_type_starts_its_table_afresh():
    cosine = {"optimizer.lr_schedule": {"type": "cosine", "min_lr": 1e-5, "warmup_steps": 7}}
    same = bdh.load_config(cosine, {"optimizer.lr_schedule.type": "cosine"}).optimizer.lr_schedule
    other = bdh.load_config(cosine, {"optimizer.lr_schedule.type": "step"}).optimizer.lr_schedule
    assert (same.min_lr, same.warmup_steps, other.min_lr, other.warmup_steps) == (1e-5, 7, 0, None)


def test_another_change_of_type_keeps_what_still_applies():
    first = {"dataset": {"type": "files", "path": "x", "train_split_ratio": 0.5, "tokenizer.type": "byte"}}
    dataset = bdh.load_config(first, {"dataset.type": "shakespeare"}).dataset
    assert (dataset.path, dataset.train_split_ratio, dataset.tokenizer.type) == (None, 0.5, "byte")


def test_one_clip_clears_the_other_and_max_iters_clears_epochs():
    config = bdh.load_config({"training.epochs": 3}, {"optimizer.grad_clip_value": 0.5, "training.max_iters": 9})
    assert (config.optimizer.grad_clip_norm, config.training.epochs) == (None, None)
    assert bdh.load_config({"training.epochs": 3, "training.max_iters": 9}).training.epochs == 3


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("optimizer.grad_clip_norm", "None", None),
        ("optimizer.learning_rate", "1", 1.0),
        ("training.epochs", "1e2", 100),
        ("model.fused_kernels", "false", False),
        ("model.alibi_slopes", "[1, 0.5, 0.25, 0]", (1, 0.5, 0.25, 0)),
        ("model.alibi_slopes", "1,0.5,0.25,0", (1, 0.5, 0.25, 0)),
        ("generation.prompt", "None", "None"),
        ("generation.prompt", "12", "12"),
        ("runtime.memory", "Exclusive", "exclusive"),
    ],
)
def test_flag_text_takes_the_options_type(key, text, value):
    assert bdh.load_config({key: Text(text)})[key] == value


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
        ({"dataset.path": "x"}, "dataset.path does not apply when dataset.type is python_stdlib"),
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
    assert len(notices) == 3
    assert all(
        key in line for key, line in zip(["fast_train", "context_strategy", "wgpu.backend"], notices, strict=True)
    )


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
