"""Native files, subclasses of the language task, and the evaluation harness."""

import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import bdh
from bdh.cli import main
from tests.helpers import DATA, TINY, assert_close, assert_identical, serving, tiny
from tests.language.test_reading import CHARS, logits_of, nats, untrained
from tests.training.stored_runs import NAMES, outputs

pytestmark = pytest.mark.thorough


def export(run, file="model.safetensors"):
    assert main(["export", f"--workdir={run}", f"--output={file}", "--format=native"]) == 0
    return file


@pytest.mark.parametrize("name", NAMES)
def test_any_model_is_one_file_that_gives_the_same_outputs(name):
    shutil.copytree(DATA / "format_1", ".", dirs_exist_ok=True)
    file = export(name)
    shutil.rmtree(name)
    assert_close(outputs(file, name), np.array(json.loads(Path("expected.json").read_text())[name]["outputs"]))
    assert bdh.load(file).step == 2


def test_a_file_starts_a_run_and_holds_code_that_runs_only_when_trusted():
    Path("mine.py").write_text("def double(x):\n    return 2 * x * (x > 0)\n")
    parent = bdh.train(tiny({"model.activation": "mine.py:double", "training.max_iters": 1}), "parent")
    file = export("parent")
    shutil.rmtree("parent")
    os.remove("mine.py")
    with pytest.raises(bdh.Error, match="trust_code=True"):
        bdh.load(file)
    changes = {"training.init_from": file, "training.max_iters": 1, "optimizer.learning_rate": 1e-12}
    child = bdh.train({key: TINY[key] for key in TINY if key != "model"} | changes, "child", trust_code=True)
    assert_close(child.state.params, parent.state.params, 1e-6)
    assert Path("child/code/activation/mine.py").exists()


def test_an_earlier_export_is_moved_aside():
    Path("model.safetensors").write_text("precious")
    export(DATA / "format_1" / "language")
    export(DATA / "format_1" / "language")
    assert sorted(os.listdir()) == ["model.old-1.safetensors", "model.safetensors"]
    assert Path("model.old-1.safetensors").read_text() == "precious"


def test_a_file_that_is_not_ours_or_not_whole_is_refused_and_writes_nowhere(monkeypatch):
    monkeypatch.setenv("BDH_CACHE_DIR", str(Path("cache").resolve()))
    file = Path(export(DATA / "format_1" / "language"))
    Path("cut.safetensors").write_bytes(file.read_bytes()[:-9])
    safetensors.numpy.save_file({"w": np.ones(1)}, "other.safetensors")
    for name, message in {"cut": "nor a whole safetensors file", "other": "use bdh import"}.items():
        with pytest.raises(bdh.Error, match=message):
            bdh.load(f"{name}.safetensors")
    with safetensors.safe_open(file, "numpy") as opened:
        notes = json.loads(opened.metadata()["bdh"])
    notes["files"] |= {"../../../../escaped.py": "", "code/../../escaped.py": ""}
    safetensors.numpy.save_file(safetensors.numpy.load_file(file), "odd.safetensors", {"bdh": json.dumps(notes)})
    assert bdh.load("odd.safetensors").step == 2
    assert not list(Path().rglob("escaped.py"))


@pytest.mark.slow
def test_a_hub_repository_that_holds_a_file():
    data = Path(export(DATA / "format_1" / "language", "dragon.safetensors")).read_bytes()

    def hub(path):
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in ("README.md", "a.safetensors")]
            return 200, {}, json.dumps(listing).encode()
        if path.endswith("/mine/dragon/resolve/main/a.safetensors") or "/resolve/aaaa" in path:
            return 200, {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}, data
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    program = "import bdh\nfor name in 'mine/dragon', 'hf://mine/dragon/a.safetensors':\n"
    program += "    print(bdh.load(name).step, bdh.load_config({'training.init_from': name}).model.n_embd)"
    with serving(hub) as url:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": url, "HF_HOME": "home", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, check=True)
    assert done.stdout.split() == [b"2", b"16"] * 2


class Penalized(bdh.LanguageTask):
    def loss(self, variables, batch, context):
        outputs = super().loss(variables, batch, context)
        penalty = 100 * jnp.square(variables["params"]["lm_head"]).sum() * context.train
        return dataclasses.replace(outputs, loss=outputs.loss + penalty)


def test_a_run_with_a_changed_loss_is_a_language_run():
    config = tiny()
    stock, changed = bdh.train(config, "stock"), bdh.train(config, "changed", task=Penalized(config))
    assert abs(changed.state.params["lm_head"]).max() < 0.5 * abs(stock.state.params["lm_head"]).max()
    lm = bdh.load("changed")
    assert_identical(lm.variables["params"], changed.state.params)
    assert len(lm.generate("3 ", 4)) == 6
    assert bdh.analysis.read(lm, "3 dragons").x_density.shape == (1, 9, 2)
    assert [str(row["code"]).split()[0] for row in bdh.compare("stock", "changed").rows] == ["None", "Penalized"]
    with pytest.raises(bdh.Error, match="its task was Penalized, is language"):
        bdh.train(config, "changed")
    with pytest.raises(bdh.Error, match=r"another model\.n_embd"):
        bdh.train(tiny({"model.n_embd": 32}), "other", task=Penalized(config))


@pytest.mark.slow
def test_the_real_harness_on_local_tasks(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets
    import lm_eval.tasks

    def greedy(text, count):
        for _ in range(count):
            text += CHARS[3 + logits_of(text)[0][-1, 3:].argmax()]
        return text[-count:]

    questions, choices = ["3 dragons", "7 eggs hatch", "12 from"], ["eggs", "hatch", "5"]
    stop = greedy(questions[0], 12)[6:8]
    documents = [{"question": question, "answer": greedy(question, 12).split(stop)[0]} for question in questions]
    shared = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(documents)}, "test_split": "test"}
    tasks = {
        "multiple_choice": {"doc_to_text": "question", "doc_to_choice": choices, "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "question"},
        "generate_until": {
            "doc_to_text": "question",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": [stop], "max_gen_toks": 12, "do_sample": False},
        },
    }
    specified = [{"task": name, "output_type": name, **shared, **task} for name, task in tasks.items()]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    done = lm_eval.simple_evaluate(
        bdh.harness_model(untrained()), tasks=specified, task_manager=manager, bootstrap_iters=0
    )

    expected = [[-nats(question, f" {choice}").sum() for choice in choices] for question in questions]
    given = [[total for total, _ in sample["filtered_resps"]] for sample in done["samples"]["multiple_choice"]]
    assert_close(np.array(given), np.array(expected))
    bits = sum(nats("\n", question).sum() for question in questions) / np.log(2) / len("".join(questions))
    assert done["results"]["loglikelihood_rolling"]["bits_per_byte,none"] == pytest.approx(bits, rel=1e-4)
    generated = [sample["filtered_resps"][0] for sample in done["samples"]["generate_until"]]
    assert generated == [document["answer"] for document in documents]
