"""Kills `bdh train` or `bdh sweep` at random moments, and checks that the run still equals an unbroken one.

python experiments/benchmarks/faults.py kills --count=20 --seed=0 --kinds language sweep     (all kinds by default)
python experiments/benchmarks/faults.py memory --count=20000      (Linux)
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_CONFIG = {
    "dataset": {"type": "text", "text": "".join(f"{n} dragons hatch from {n * 7 % 10} eggs.\n" for n in range(120))},
    "model": {"n_layer": 1, "n_embd": 16, "n_head": 2, "dropout": 0.1, "rotary_embedding": "rope_alibi"},
    "training": {"block_size": 16, "batch_size": 4, "carry_state": True, "log_frequency": 1, "eval_frequency": 20},
    "optimizer": {"zclip": True},
    "generation": {"max_tokens": 0},
}
_ANSWERS = {"type": "files", "path": "answers.jsonl", "template": "{n} dragons:", "answer_field": "eggs"}
_SACCADE = {
    "dataset.max_records": 32,
    "vision": {"image_size": 16, "embed_dim": 8, "n_head": 1, "dropout": 0.1},
    "mode": {"type": "saccade", "num_glimpses": 2, "min_glimpses": 1, "glimpse_size": 4, "classify_weight": 1},
    "mode.gdpo": {"enabled": True, "group_size": 2},
    "mode.policy_updates": 2,
    "training": {"batch_size": 4, "log_frequency": 1, "eval_frequency": 20},
}
_CLASSIFY = {"mode": {"type": "classify", "cutmix": 1.0}, "vision.local_heads": 1}
KINDS: dict[str, list[dict[str, object]]] = {
    "language": [_CONFIG],
    "variant": [_CONFIG, {"model": {"memory": "delta", "decay": "gated", "shifted_heads": 1, "share_weights": False}}],
    "own_code": [_CONFIG, {"model.activation": "mine.py:squared"}],
    "float16": [_CONFIG, {"model.dtype": "float16"}],
    "sweep": [_CONFIG],
    "fine_tuning": [_CONFIG, {"dataset": _ANSWERS, "training": {"init_from": "source", "carry_state": False}}],
    "classify": [{key: _SACCADE[key] for key in ("dataset.max_records", "vision", "training")}, _CLASSIFY],
    **{memory: [_SACCADE, {"mode.memory": memory}] for memory in ("canvas", "synapses", "features")},
}
_PATIENCE_SECONDS = 600
_STEPS_A_KILL = 30  # more than a process gets done before its kill


def start(kind: str, workdir: Path, steps: int, *flags: str) -> subprocess.Popen[bytes]:
    """A sweep shares the steps between two runs."""
    folder, words = workdir.parent, ["sweep", "--seeds=2"] if kind == "sweep" else ["train"]
    for index, layer in enumerate(KINDS[kind]):
        (folder / f"{index}.json").write_text(json.dumps(layer))
        words.append(f"--config={index}.json")
    words += [f"--workdir={workdir}", f"--config.training.max_iters={steps // 2 if kind == 'sweep' else steps}"]
    with (folder / "log.txt").open("ab") as log:
        return subprocess.Popen([sys.executable, "-m", "bdh", *words, *flags], stdout=log, stderr=log, cwd=folder)


def _runs(workdir: Path) -> list[Path]:
    return sorted(workdir.glob("seed=*")) or [workdir]


def wait_for(condition: Callable[[], bool], process: subprocess.Popen[bytes], folder: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(f"bdh hangs:\n{(folder / 'log.txt').read_text()[-2000:]}")
        if process.poll() is not None:
            raise RuntimeError(f"bdh ended with {process.returncode}:\n{(folder / 'log.txt').read_text()[-2000:]}")
        time.sleep(0.002)


def logged_step(workdir: Path) -> int:
    return sum(map(_last_step, _runs(workdir)))


def _last_step(run: Path) -> int:
    try:
        with (run / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 1000))
            return json.loads(file.read().split(b"\n")[-2])["step"]
    except (OSError, IndexError, ValueError):
        return 0


def _drafts(workdir: Path) -> set[tuple[Path, int]]:
    """Checkpoints being written."""
    try:
        return {(path, path.stat().st_ctime_ns) for run in _runs(workdir) for path in run.glob("checkpoints/*-tmp")}
    except FileNotFoundError:
        return set()


def _kill_once(kind: str, workdir: Path, steps: int, moment: str, rng: random.Random, start_seconds: float) -> None:
    step, drafts = logged_step(workdir), _drafts(workdir)
    condition, longest = {
        "starting": (lambda: True, start_seconds),
        "making the folder": (workdir.exists, 0.02),
        "stepping": (lambda: logged_step(workdir) > step + 3, 0.1),
        "saving": (lambda: bool(_drafts(workdir) - drafts), 0.1),
    }[moment]
    with start(kind, workdir, steps, "--config.training.checkpoint_frequency=5") as process:
        try:
            wait_for(condition, process, workdir.parent)
            deadline = time.monotonic() + rng.uniform(0, longest)
            wait_for(lambda: time.monotonic() > deadline or logged_step(workdir) > step + 15, process, workdir.parent)
        finally:
            process.kill()


def _finish(kind: str, workdir: Path, steps: int) -> float:
    """Runs to the end, and returns the seconds until it logged a step."""
    began = time.monotonic()
    with start(kind, workdir, steps) as process:
        wait_for(lambda: logged_step(workdir) > 0, process, workdir.parent)
        seconds = time.monotonic() - began
        wait_for(lambda: process.poll() == 0, process, workdir.parent)
    return seconds


def kills(folder: Path, count: int, seed: int, kind: str = "language") -> dict[str, object]:
    import jax
    from etils import epath

    from bdh.training.checkpoints import load_variables

    rng, steps = random.Random(seed), _STEPS_A_KILL * count
    broken, unbroken = folder / "broken", folder / "unbroken"
    (folder / "mine.py").write_text("def squared(drive):\n    return drive.clip(0) ** 2\n")
    (folder / "answers.jsonl").write_text("".join(json.dumps({"n": n, "eggs": n % 7}) + "\n" for n in range(120)))
    if kind == "fine_tuning":
        _finish("language", folder / "source", 20)
    start_seconds = _finish(kind, unbroken, steps)
    later = rng.choices(["starting", "stepping", "saving"], [1, 2, 2], k=count)
    moments, torn = ["making the folder", "saving", "stepping", *later][:count], 0
    for moment in moments:
        before = _drafts(broken)
        _kill_once(kind, broken, steps, moment, rng, start_seconds)
        torn += bool(_drafts(broken) - before)
    reached = logged_step(broken)
    _finish(kind, broken, steps)

    def weights(workdir: Path) -> list[bytes]:
        stored = [load_variables(epath.Path(run / "checkpoints"), "latest")[0] for run in _runs(workdir)]
        return [leaf.tobytes() for leaf in jax.tree.leaves(stored)]

    def metrics(workdir: Path) -> list[bytes]:
        return [(run / "metrics.jsonl").read_bytes() for run in _runs(workdir)]

    return {
        "kills": dict(collections.Counter(moments)),
        "left a checkpoint half written": torn,
        "step at the last kill": reached,
        "damaged checkpoints": len(list(broken.glob("**/*damaged*"))),
        "same weights": weights(broken) == weights(unbroken),
        "same metrics.jsonl": metrics(broken) == metrics(unbroken),
    }


def memory(folder: Path, steps: int, seed: int) -> dict[str, object]:
    """Resident megabytes at each tenth of a run, with the usual rates of logging, validating and saving."""
    workdir, sizes = folder / "run", {}
    usual = ["--config.training.log_frequency=50", "--config.training.eval_frequency=500", f"--config.seed={seed}"]
    with start("language", workdir, steps + 1000, *usual) as process:
        for step in range(steps // 10, steps + 1, steps // 10):
            wait_for(lambda: logged_step(workdir) >= step, process, folder)  # noqa: B023
            status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            sizes[f"MB at step {step}"] = round(int(status["VmRSS"].split()[0]) / 1024)
    return dict(sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=["kills", "memory"])
    parser.add_argument("--count", type=int, required=True, help="kills of each kind, or steps")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS), help="of run to kill")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    failed = False
    for kind in flags.kinds if flags.trial == "kills" else ["language"]:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = Path(scratch), flags.count, flags.seed
            report = kills(*arguments, kind) if flags.trial == "kills" else memory(*arguments)
        print(kind, json.dumps(report, indent=2), flush=True)
        failed |= any(value is False for value in report.values())
    sys.exit(failed)
