"""The run folders that stand for a format version. Write those of a new version once, and never again:

python -m tests.training.stored_runs tests/data/format_2

Kinds of run that came after their format's release are in a folder beside it. Names after the folder choose kinds.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import optax
from PIL import Image

import bdh
from bdh.cli import main
from tests.helpers import TINY, TINY_VISION, write_teacher
from tests.training.regression import Regression
from tests.training.stored_parts import SOURCE, Sparse, Summer, Summing, in_a_cell

_SHORT = {
    "training": {"max_iters": 2, "batch_size": 4, "log_frequency": 1, "eval_frequency": 0},
    "optimizer.lr_schedule": None,
    "runtime.mesh": {"data": 1, "neuron": 1},
}
_VISION = [TINY_VISION, _SHORT, {"dataset": {"type": "image_folder", "path": "images"}}]
_GLIMPSES = {"num_glimpses": 2, "glimpse_size": 4, "glimpse_patch_size": 2, "pyramid_levels": 1, "inner_steps": 1}
CONFIGS = {
    "language": [TINY, _SHORT, {"model.rotary_embedding": "rope_alibi", "training.carry_state": True}],
    "transformer": [TINY, _SHORT, {"model.type": "transformer", "optimizer": {"type": "muon", "zclip": True}}],
    "distill": [
        *_VISION,
        {"mode": {"type": "distill", "teacher": {"name": "teacher", "image_size": 16}}, "vision.projection_dim": 12},
    ],
    "lejepa": [
        *_VISION,
        {"mode": {"type": "lejepa", "sigreg_directions": 8}},
        {"vision": {"projection_batch_norm": True, "projection_hidden_dim": 8, "projection_dim": 4}},
    ],
    "mae": [*_VISION, {"mode.cross_view": True}],
    "saccade": [*_VISION, {"mode": {"type": "saccade", **_GLIMPSES, "gdpo": {"enabled": True, "group_size": 2}}}],
}
NAMES = [*CONFIGS, "custom"]

_EYES = {"type": "saccade", "num_glimpses": 2, "glimpse_size": 4, "inner_steps": 1, "classify_weight": 1}
_SEARCH = {"gaze": "search", "overview_size": 4, "may_stop": True, "gdpo": {"enabled": True, "group_size": 2}}
_ANSWERS = {"type": "files", "path": "answers.jsonl", "template": "{n} dragons:", "answer_field": "eggs"}
_LATER = {
    "variant": [TINY, _SHORT, {"model": {"memory": "delta", "decay": "gated", "share_weights": False}}],
    "float16": [TINY, _SHORT, {"model.dtype": "float16", "dataset.tokenizer": {"type": "subword", "vocab_size": 280}}],
    "answers": [TINY, _SHORT, {"dataset": _ANSWERS}],
    "classify": [
        *_VISION,
        {"mode": {"type": "classify", "mixup": 0.2}, "vision": {"local_heads": 1, "share_weights": False}},
    ],
    "synapses": [*_VISION, {"mode": {**_EYES, "memory": "synapses"}}],
    "features": [*_VISION, {"mode": {**_EYES, "memory": "features"}}],
    "search": [*_VISION, {"mode": {**_EYES, **_SEARCH, "memory": "synapses", "pixel_weight": 0}}],
}
CONFIGS |= _LATER

_CARRIED = [TINY, _SHORT, {"model.n_layer": 2, "training.carry_state": True}]
_IN_A_FILE = {"memory": "mine.py:Gated", "memory_options.floor": 0.5, "activation": "mine.py:raised"}
_OWN = {
    "file": [*_CARRIED, {"model": {**_IN_A_FILE, "type": "mine.py:Hooked"}}],
    "notebook": [*_CARRIED, {"model.share_weights": False}],
    "pickle": _CARRIED,
    "vision_file": [*_VISION, {"vision": {"activation": "mine.py:raised", "steps": 2}}],
    "subclass": [*_CARRIED, {"task.weight": 0.5, "model": {"rotary_embedding": "rope_alibi", "shifted_heads": 1}}],
    "task": [_SHORT, {"task": {"type": "mine", "depth": 3}}],
    "learned": [*_CARRIED, {"model.decay": "learned", "optimizer.lr_schedule": {"initial_lr": 0.02}}],
}
EXPORTS = {f"{name}.safetensors": name for name in ("file", "pickle", "vision_file")}
FOLDERS = {"format_1": NAMES, "format_1_later": list(_LATER), "format_1_code": list(_OWN)}


def write_inputs():
    write_teacher()
    Path("answers.jsonl").write_text("".join(json.dumps({"n": n, "eggs": n % 7}) + "\n" for n in range(40)))
    rng = np.random.default_rng(0)
    for index in range(8):
        path = Path("images", "train" if index < 6 else "val", "ab"[index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)


def outputs(place, name=None):
    opened, name = bdh.load(place, trust_code=True), name or place
    if name == "custom":
        return np.asarray(opened.variables["params"]["w"])
    if name == "task":
        return np.asarray(Summer().apply(opened.variables, np.tri(5, dtype=int)))
    if name == "answers":  # its vocabulary lacks some of these letters, so `score` refuses
        ids = opened.tokenizer.encode("7 dragons hatch")
        logits, _ = opened.model.apply(opened.variables, ids[None, :-1])
        return np.asarray(optax.softmax_cross_entropy_with_integer_labels(logits[0], ids[1:]))
    return opened.score("7 dragons hatch").losses if hasattr(opened, "score") else opened.embed("images/val/a/6.png")


def _train(name, config, workdir):
    tasks = {"custom": Regression, "task": Summing, "subclass": lambda: Sparse(config)}
    return bdh.train(config, workdir, task=tasks[name]() if name in tasks else None, trust_code=True)


def resumed_losses(name, workdir):
    """The losses of two more steps."""
    run = _train(name, bdh.load_config(f"{workdir}/config.json", {"training.max_iters": 4}, trust_code=True), workdir)
    return np.array([line["loss"] for line in run.history if line["split"] == "train"])


def _from_python(name):
    if name not in ("notebook", "pickle"):
        return {}
    cell = in_a_cell(SOURCE, with_lines=name == "notebook")
    return {"model": {"memory": cell["Gated"], "activation": cell["raised"], "type": cell["Hooked"]}}


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_inputs()
    Path("mine.py").write_text(SOURCE)
    expected = {}
    for name in sys.argv[2:] or [*CONFIGS, *_OWN, "custom"]:
        _train(name, bdh.load_config(*(CONFIGS | _OWN).get(name, [_SHORT]), _from_python(name)), name)
        for extra in [*Path(name).glob("events.*"), Path(name, "curves.png"), Path(name, ".lock")]:
            extra.unlink(missing_ok=True)
        for marker in Path(name).glob("checkpoints/*/commit_success.txt"):  # it names the folder it was written to
            marker.write_text(marker.read_text().replace(os.getcwd(), "."))
        shutil.rmtree(Path(name, "samples"), ignore_errors=True)
        losses = resumed_losses(name, shutil.copytree(name, "copy"))
        shutil.rmtree("copy")
        expected[name] = {"outputs": outputs(name).tolist(), "losses": losses.tolist()}
        if (file := f"{name}.safetensors") in EXPORTS:
            main(["export", f"--workdir={name}", "--format=native", f"--output={file}"])
    for needed_by, name in {"distill": "teacher", "answers": "answers.jsonl", None: "mine.py"}.items():
        if needed_by not in expected:
            (shutil.rmtree if os.path.isdir(name) else os.remove)(name)
    Path("expected.json").write_text(json.dumps(expected) + "\n")
