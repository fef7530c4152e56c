"""Runs with the user's own parts: naming them, storing them, trusting them, and what refuses them."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.cli import main
from bdh.config import code
from bdh.config.capture import capture
from bdh.layer import parts as parts_of
from bdh.runs.configs import compose
from bdh.runs.kinds import kind_named
from bdh.training.trainer import Trainer
from tests.helpers import TEXT, TINY, TINY_VISION, assert_close, assert_identical, tiny
from tests.layer import rules
from tests.training.stored_parts import in_a_cell

pytestmark = pytest.mark.thorough

MINE = (
    Path(rules.__file__).read_text()
    + """

def squared_relu(drive):
    return jax.nn.relu(drive) ** 2


class Doubled(bdh.BDH):
    def features(self, tokens, state=None, **options):
        v, state = super().features(tokens, state, **options)
        return 2 * v[..., ::-1], state


class Biased(bdh.BDH):
    @nn.compact
    def __call__(self, tokens, state=None, **options):
        logits, state = super().__call__(tokens, state, **options)
        return nn.Dense(logits.shape[-1])(logits) + logits, state
"""
)
QUICK = {"training": {"max_iters": 3, "eval_frequency": 0, "block_size": 8}, "optimizer.lr_schedule": None}
PARTS = {"model": {"memory": "mine.py:Elaborate", "activation": "mine.py:squared_relu", "rotary_embedding": "rope"}}


def config(*changes):
    return bdh.load_config(TINY, QUICK, *changes)


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("own"))
        Path("mine.py").write_text(MINE)
        bdh.train(config(PARTS, {"training.carry_state": True, "runtime.mesh.data": 2}), "run")
    return folder / "run"


@pytest.fixture
def run(_trained):
    """A run whose mine.py is gone."""
    return shutil.copytree(_trained, "run")


def check_every_use_agrees(lm):
    """Sampling, scoring and analysis against one call of the model on the whole text."""
    text = lm.generate("3 dragons hatch", max_tokens=6, temperature=0)
    ids = lm.tokenizer.encode(text)
    logits = np.array(jax.jit(lm.model.apply)(lm.variables, ids[None])[0][0])
    losses = -np.asarray(jax.nn.log_softmax(logits))[np.arange(len(ids) - 1), ids[1:]]
    logits[:, list(lm.tokenizer.unused)] = -np.inf
    assert logits.argmax(-1)[-7:-1].tolist() == ids[-6:].tolist()
    assert_close(lm.score(text).losses, losses)
    assert_close(bdh.analysis.read(lm, text).surprise[1:], losses)


def test_a_run_loads_from_its_own_copy_and_every_use_has_its_parts(run):
    assert json.loads(Path("run/config.json").read_text())["model"]["memory"] == "mine.py:Elaborate"
    assert Path("run/code/memory/mine.py").read_text() == MINE
    lm = bdh.load(run, trust_code=True)
    assert lm.variables["params"]["layer"]["memory"]["gain"].std() > 0
    check_every_use_agrees(lm)
    report = bdh.analyze(run, "3 dragons", trust_code=True).read_text()
    assert "synapse traces cannot serve model.memory=mine.py:Elaborate" in report
    assert "Degrees and modularity" in report


def test_nothing_stored_runs_untrusted(run, capsys):
    Path("run/code/memory/mine.py").write_text("open('ran', 'w')")
    Path("mine.py").write_text("open('ran', 'w')")
    for arguments in (
        "generate --workdir=run",
        "evaluate --workdir=run",
        "analyze --workdir=run",
        "export --workdir=run --output=x.safetensors",
        "merge run run --workdir=merged",
        "train --config.training.init_from=run",
        "train -c run/config.json --workdir=run",
    ):
        assert main(arguments.split()) == 2
        assert "--trust_code" in capsys.readouterr().err, arguments
    with pytest.raises(bdh.Error, match="trust_code=True"):
        bdh.load(run)
    with pytest.raises(bdh.Error, match=r"cannot resume.*model.memory was 'mine.py:Elaborate', is 'hebbian'"):
        bdh.train(config(), run)
    stored = json.loads(Path("run/config.json").read_text())
    stored["model"] |= {"memory": "hebbian", "activation": "relu"}
    Path("run/config.json").write_text(json.dumps({**stored, "model.type": "mine:Anything"}))
    with pytest.raises(bdh.Error, match="trust_code=True"):
        bdh.load(run)
    assert not Path("ran").exists()


def test_resuming_takes_a_moved_file_or_the_copy_and_notices_a_changed_one(run):
    longer = {"training": {"carry_state": True, "max_iters": 5}, "runtime.mesh.data": 2}
    Path("mine.py").write_text(MINE.replace("** 2", "** 3"))
    with pytest.raises(bdh.Error, match=r"the code of model.memory=mine.py:Elaborate has changed.*code/memory/mine.py"):
        bdh.train(config(PARTS, longer), run, trust_code=True)
    Path("mine.py").unlink()
    with pytest.raises(bdh.Error, match=r"has model.memory=mine.py:Elaborate, and loading it runs that code"):
        bdh.train({**config(longer).to_dict(), "model": {**TINY["model"], **PARTS["model"]}}, run)

    Path("moved.py").write_bytes(MINE.replace("\n", "\r\n").encode())
    moved = {"model": {key: value.replace("mine", "moved") for key, value in PARTS["model"].items()}}
    unbroken = bdh.train(config(moved, longer), "unbroken")
    assert_identical(bdh.train(config(moved, longer), shutil.copytree(run, "copy")).state, unbroken.state)
    assert_identical(bdh.train(bdh.load_config("run/config.json", longer, trust_code=True), run).state, unbroken.state)
    assert unbroken.state.skipped == 0


def test_fine_tuning_inherits_the_code_or_replaces_it_unread(run):
    changes = {"training.init_from": "run"}
    assert bdh.load_config(changes, trust_code=True).model.memory == "mine.py:Elaborate"
    assert bdh.load_config(changes, {"model": {"memory": "delta", "activation": "relu"}}).model.memory == "delta"


@pytest.mark.parametrize("name", ["Doubled", "Biased"])
def test_a_subclass_is_trained_sampled_scored_and_analysed_as_written(name):
    Path("mine.py").write_text(MINE)
    final = bdh.train(config({"model.type": f"mine.py:{name}"}), "run").metrics["valid"]
    lm = bdh.load("run", trust_code=True)
    check_every_use_agrees(lm)
    valid = TEXT[int(len(TEXT) * 0.9) :]
    windows = [lm.score(valid[start : start + 9]).losses for start in range(0, len(valid) - 1, 8)]
    assert final["loss"] == pytest.approx(np.concatenate(windows).mean(), rel=1e-5)
    with pytest.raises(bdh.Error, match=f"merging cannot serve model.type={name}"):
        bdh.merge("run", "run", "merged", trust_code=True)


@pytest.mark.parametrize("changes", [{"memory": "delta", "decay": "gated"}, {"activation": "top_k"}])
def test_a_built_in_variant_needs_no_trust_and_every_use_has_its_parts(changes):
    bdh.train(config({"model": changes}), "run")
    check_every_use_agrees(bdh.load("run"))


@pytest.mark.parametrize("block", ["bdh:Primed", bdh.Block])
def test_our_own_blocks_need_no_trust_and_no_folder_can_stand_in_for_them(block):
    bdh.train(config({"model.block": block}), "run")
    Path("run/code/block").mkdir(parents=True)
    Path("run/code/block/bdh.py").write_text("open('ran', 'w')")
    check_every_use_agrees(bdh.load("run"))
    assert not Path("ran").exists()


def test_what_cannot_serve_a_variant_names_it(run, capsys):
    lm, part = bdh.load(run, trust_code=True), "cannot serve model.memory=mine.py:Elaborate"
    with pytest.raises(bdh.Error, match=f"synapse traces {part}"):
        bdh.analysis.find_synapses(lm, ["3 dragons"], ["7 eggs"])
    for arguments in ("export --workdir=run --output=x.safetensors", "merge run run --workdir=merged"):
        assert main([*arguments.split(), "--trust_code"]) == 2
        assert part in capsys.readouterr().err
    for changes, name in [({"memory": "delta"}, "memory=delta"), ({"activation": "top_k"}, "activation=top_k")]:
        with pytest.raises(bdh.Error, match=f"neuron sharding .* cannot serve model.{name}"):
            bdh.train(tiny({"model": changes, "runtime.mesh.neuron": 2}), "sharded")
    tiny({"model": {"type": "transformer", "decay": "gated"}})
    assert "model.decay=gated is ignored: model.type is transformer" in capsys.readouterr().err
    with pytest.raises(bdh.Error, match=r"must be a subclass of bdh.BDH"):
        tiny({"model.type": rules.Decaying})
    assert sorted(path.name for path in Path().iterdir()) == ["run"]


def test_parameters_declare_their_roles_whatever_their_names():
    def described(*sources):
        options = compose(sources)
        program = Trainer(kind_named(options.kind).make_task(options, None), options, jax.devices())
        params = program.abstract_state.params
        return program.task.optimizer_labels(params), jax.tree.map(lambda leaf: tuple(leaf.sharding.spec), params)

    class Named(rules.Decaying):
        def setup(self):
            self.decoder = self.param("decoder", jax.nn.initializers.ones, (2, 16, 16))
            self.mixer = bdh.param(self, "mixer", jax.nn.initializers.ones, (4, 4), role="matrix")

    labels, specs = described(TINY, {"model.memory": Named})
    assert labels["layer"]["memory"] == {"decoder": "default", "mixer": "matrix"}
    assert specs["layer"]["memory"]["decoder"] == ()
    labels, specs = described(TINY, {"model": {"decay": "learned", "share_weights": False}, "runtime.mesh.neuron": 2})
    own = {"encoder": "matrix", "encoder_v": "matrix", "decoder": "matrix", "memory": {"decay": {"logits": "no_decay"}}}
    assert labels == {"embed": "default", "lm_head": "default", "layer": {"layer_0": own}}
    assert specs["layer"]["layer_0"]["memory"]["decay"]["logits"] == (None, "neuron")
    assert specs["layer"]["layer_0"]["encoder_v"] == (None, None, "neuron")


def test_the_vision_encoder_takes_an_activation_of_your_own():
    Path("mine.py").write_text("def silent(drive):\n    return 0 * drive\n")
    changes = {"vision.activation": "mine.py:silent", "training.max_iters": 1}
    bdh.train(bdh.load_config(TINY_VISION, changes), "run")
    Path("mine.py").unlink()
    model, images = bdh.load("run", trust_code=True), np.random.default_rng(0).random((2, 16, 16, 3))
    assert_close(model.embed(images, steps=1, patches=True), model.embed(images, steps=0, patches=True))


CELL = """
import jax.numpy as jnp
from jax.nn import relu as rectified
import bdh
POWER, x = 2, object()
def raised(x):
    return rectified(x) ** POWER
class Mine(bdh.Memory):
    scale: float = POWER
    @property
    def shape(self):
        return (self.heads, self.width)
    def initial_state(self):
        return jnp.ones(self.shape)
    def step(self, state, x, v, position):
        return state, self.scale * state + raised(v)
"""


@pytest.mark.parametrize(
    ("source", "with_lines", "stored_as", "expected"),
    [
        (CELL, True, "Mine.py:Mine", 11),
        (CELL, False, "Mine.pickle:Mine", 11),
        (CELL + "POWER = 3", True, "Mine.pickle:Mine", 29),  # its source would now give another default
    ],
)
def test_a_notebooks_class_is_stored_as_source_if_that_is_faithful(source, with_lines, stored_as, expected):
    stored = capture(in_a_cell(source, with_lines)["Mine"], "model.memory")
    assert stored == stored_as
    Path(code.split(stored)[0]).write_bytes(stored.content)
    use = f"print(bdh.BDHConfig(memory={stored_as!r}).memory.value().step(1, 0, 3.0, 0)[1])"
    printed = subprocess.run([sys.executable, "-c", f"import bdh; {use}"], capture_output=True, text=True, check=True)
    assert float(printed.stdout) == expected

    def same(other):
        return code.same_content(stored.content, capture(in_a_cell(other, with_lines)["Mine"], "").content, stored)

    assert same("\n\n" + source)
    assert not same(source.replace("state + raised", "state - raised"))
    assert not same(source.replace("** POWER", "** (POWER + 1)"))


def test_objects_from_python_train_resume_and_load():
    def parts(power):
        return {"model": {"memory": in_a_cell(CELL)["Mine"], "activation": lambda z: jnp.abs(z) ** power}}

    options = {"model.memory_options.scale": 0.5, "model.fused_kernels": False}
    bdh.train(config(parts(2), options), "run")
    with pytest.raises(bdh.Error, match=r"the code of model.activation=.* has changed"):
        bdh.train(config(parts(3), options), "run")
    assert bdh.train(config(parts(2), options), "run").state.step == 3
    loaded = bdh.load("run", trust_code=True).model.config
    assert (parts_of.make_memory(loaded).scale, parts_of.make_activation(loaded)(jnp.array(-3.0))) == (0.5, 9)
    pickled = Path("run/code/activation/lambda.pickle")
    pickled.write_bytes(b"2.7" + pickled.read_bytes()[len(code.PYTHON) :])
    with pytest.raises(bdh.Error, match=r"pickled by Python 2\.7"):
        bdh.load("run", trust_code=True)


def test_a_module_is_copied_unless_it_is_installed(monkeypatch):
    Path("lab").mkdir()
    Path("lab/__init__.py").write_text("from lab.parts import cubed")
    Path("lab/parts.py").write_text("def cubed(z):\n    return z**3\n")
    stored = capture(code.load("lab:cubed", ""), "")
    for name in ("lab", "lab.parts"):
        monkeypatch.delitem(sys.modules, name)
    assert (stored, stored.content) == ("lab.parts:cubed", Path("lab/parts.py").read_bytes())
    shutil.rmtree("lab")
    assert code.load(stored, "", stored.content).value(2) == 8
    assert capture(code.load("jax.nn:silu", ""), "").content is None
    assert code.load(capture(jnp.tanh, ""), "").value is jnp.tanh


def test_an_edited_file_is_not_taken_for_the_one_that_was_compiled():
    def output(source):
        Path("mine.py").write_text(source)
        layer, v = bdh.BDHLayer(8, activation="mine.py:f"), np.random.default_rng(0).normal(size=(1, 3, 8))
        return layer.init_with_output(jax.random.key(0), v)[0][0]

    assert np.abs(output("f = lambda z: z") - output("f = lambda z: 0 * z")).max() > 0.01


def test_a_loaded_config_takes_a_rule_and_its_options_by_assignment():
    loaded = bdh.load_config()
    loaded.model.memory, loaded.model.memory_options.rate = rules.Decaying, 0.7
    assert parts_of.make_memory(compose([loaded]).model).rate == 0.7


def test_a_module_that_trains_as_it_is_imported_is_not_run_again(monkeypatch):
    Path("script.py").write_text(
        "from bdh.config.capture import capture\ndef f(z):\n    return z\nstored = capture(f, '')\nprint('ran')"
    )
    monkeypatch.syspath_prepend(".")
    stored = importlib.import_module("script").stored
    monkeypatch.delitem(sys.modules, "script")
    assert stored.content.strip() == b"def f(z):\n    return z"
