import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import bdh
from bdh.cli import main
from tests.helpers import ROOT, TINY, serving


def script(name, *flags):
    command = [sys.executable, ROOT / "experiments" / name, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.mark.thorough
def test_the_scripts_train_and_generate(capsys):
    Path("tiny.json").write_text(json.dumps(TINY))
    flags = [f"--config={ROOT}/configs/base.py", "-c", "tiny.json", "--config.generation.max_tokens", "20"]
    trained = script("train_lm.py", *flags, "--workdir=run", "--backend=CPU")
    assert "perplexity" in trained.stdout
    assert "float32" in trained.stderr
    sample = script("generate.py", "--workdir=run", "--prompt=3 dragons", "--max_tokens=20").stdout
    assert len(sample) == len("3 dragons") + 20 + 1
    assert trained.stdout.endswith(sample)
    assert main(["--workdir", "run", "evaluate", "--step=best"]) == 0
    best = min(
        record["loss"]
        for record in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        if record["split"] == "valid"
    )
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(best, rel=1e-6)


def test_the_version_and_the_help(capsys):
    assert main(["--version"]) == 0
    assert (
        capsys.readouterr().out == f"bdh {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )
    assert main(["--help"]) == 0
    assert re.search(r"^  vision/mae +\w.+\.$", capsys.readouterr().out, re.MULTILINE)
    assert main(["compare", "--help"]) == 0
    own = capsys.readouterr().out
    assert ("latex" in own, "--workdir" in own, "presets" in own) == (True, False, False)


@pytest.mark.thorough
def test_build_vocab_writes_the_vocabulary_and_no_run():
    script(
        "build_vocab.py", "--config.dataset.type=text", "--config.dataset.text=abba c", "--config.dataset.cache_dir=."
    )
    expected = {"chars": ["\0", "\1", "\2", "\3", "a", "b", " ", "c"], "bos": 1, "eos": 2, "pad": 0, "unk": 3}
    assert json.loads(Path("vocab.json").read_text()) == expected
    assert not Path("runs").exists()


def assert_refused(arguments, cause, capsys):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert output.out == ""
    message = output.err[output.err.index("error: ") :]
    assert cause in message
    assert len(message.splitlines()) <= 2
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--config.model.n_layers=2", "did you mean model.n_layer?"),
        ("--config.optimizer.learning_rate=0", "optimizer.learning_rate must be > 0"),
        ("--config.optimizer.learning_rate=nan", "optimizer.learning_rate must be > 0"),
        ("--config.optimizer.weight_decay=-1", "optimizer.weight_decay must be >= 0"),
        ("--config.optimizer.grad_clip_norm=inf", "optimizer.grad_clip_norm must be > 0"),
        ("--config.optimizer.grad_clip_value=0", "optimizer.grad_clip_value must be > 0"),
        (
            "--config.optimizer.grad_clip_norm=1 --config.optimizer.grad_clip_value=1",
            "optimizer.grad_clip_norm and optimizer.grad_clip_value are mutually exclusive",
        ),
        ("--config.model.n_head=3", "model.n_head (3) must divide the 512 neurons"),
        ("--config=absent.py", "absent.py"),
        ("--config.dataset.type=files --config.dataset.path=absent.txt", "absent.txt does not exist"),
        ("--config.dataset.type=text --config.dataset.text=brief", "shorter than a block"),
        ("--config.training.init_from=absent", "training.init_from"),
        ("--config.runtime.mesh.data=5", "runtime.mesh.data (5) must divide the 4 rows"),
        ("--config.runtime.mesh.data=6 --config.training.batch_size=6", "needs 6 devices"),
        ("--backend=absent", "backend absent is not available"),
        ("--wokdir=x", "--wokdir"),
    ],
)
@pytest.mark.parametrize("workdir", [[], ["--workdir=run"]], ids=["default", "named"])
def test_a_mistake_gets_a_short_error_and_leaves_no_folder(flags, cause, workdir, capsys):
    assert_refused(["train", *flags.split(), *workdir], cause, capsys)


def test_a_failed_download(capsys, monkeypatch):
    monkeypatch.setattr("bdh.runtime.download._RETRIES", 0)
    with serving(lambda path: (503, {}, b"")) as url:
        assert_refused(["train", "-c", "shakespeare", f"--config.dataset.url={url}/input.txt"], "503", capsys)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("trian", "unknown command trian"), ("generate", "needs --workdir"), ("evaluate --workdir=x", "not a run folder")],
)
def test_mistakes_in_other_commands(arguments, cause, capsys):
    assert_refused(arguments.split(), cause, capsys)


@pytest.mark.thorough
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has the backend")
def test_an_absent_accelerator_names_its_extra_and_never_falls_back():
    environment = {**os.environ, "BDH_BACKEND": "CUDA"}
    result = subprocess.run([sys.executable, "-m", "bdh", "train"], capture_output=True, text=True, env=environment)
    assert result.returncode == 2
    assert "cuda12" in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert os.listdir() == []


def test_help_lists_commands_and_flags(capsys):
    assert main([]) == main(["generate", "--help"]) == 0
    output = capsys.readouterr().out
    assert "build-vocab" in output
    assert "--max_tokens" in output


def test_importing_is_lazy_and_every_public_name_resolves():
    subprocess.run([sys.executable, "-c", "import bdh, sys; assert 'jax' not in sys.modules"], check=True)
    assert all(hasattr(bdh, name) for name in bdh.__all__)
