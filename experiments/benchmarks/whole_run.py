"""What a run of configs/base.py costs beyond its steps: python experiments/benchmarks/whole_run.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

import bdh
from bdh.config import build
from bdh.language.config import LanguageConfig
from bdh.language.data import open_rows
from bdh.language.task import NextTokenTask
from bdh.runtime import process
from bdh.training.batches import Share
from bdh.training.trainer import Trainer

STEPS, TURNS = 100, 5


def first_step(folder: Path, name: str) -> float:
    """Seconds from the command to its first logged step. All calls share one cache, empty at first."""
    command = [sys.executable, "-m", "bdh", "train", f"--workdir={folder / name}", "--config.training.log_frequency=1"]
    environment, metrics = {**os.environ, "BDH_CACHE_DIR": str(folder / "cache")}, folder / name / "metrics.jsonl"
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                raise RuntimeError(f"bdh train ended with {process.returncode}")
            time.sleep(0.02)
        process.kill()
        return time.perf_counter() - began


class Clock(bdh.Sink):
    def __init__(self) -> None:
        self.times: dict[int, float] = {}

    def on_record(self, record: dict[str, Any]) -> None:
        self.times.setdefault(record["step"], time.perf_counter())


def overheads(folder: Path) -> list[float]:
    """The loop's time over the bare step's, in turns. Each timed stretch has ten log lines and a checkpoint."""
    training = {"max_iters": 2 * STEPS, "log_frequency": 10, "checkpoint_frequency": STEPS, "eval_frequency": 0}
    options = bdh.load_config({"training": training, "generation.max_tokens": 0, "dataset.train_split_ratio": 0.999})
    config = build(LanguageConfig, options.to_dict())
    task, rows = NextTokenTask(config, open_rows(config)), config.training.batch_size
    program, batch = Trainer(task, config, process.start(config.runtime)), Share(task.train_data().batch(rows)[0], rows)
    state, ratios = jax.block_until_ready(program.train(program.initial_state(), batch)[0]), []
    for turn in range(TURNS):
        began = time.perf_counter()
        for _ in range(STEPS):
            state = jax.block_until_ready(program.train(state, batch)[0])
        bare, clock = time.perf_counter() - began, Clock()
        bdh.train(options, folder / str(turn), sinks=[clock])
        ratios.append((clock.times[2 * STEPS - 20] - clock.times[STEPS - 20]) / bare)
    return ratios


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cold, warm = (first_step(Path(scratch), name) for name in ("cold", "warm"))
        ratios = overheads(Path(scratch))
    print(f"first step: {cold:.1f} s cold, {warm:.1f} s warm")
    print(f"loop over bare step: median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")
