"""Seconds to separate validation files from training ones, and the cost of going through a long metrics.jsonl.

python experiments/benchmarks/many_files.py      (Linux)
"""

import json
import resource
import tempfile
import time
from pathlib import Path

from bdh.language.text import sources
from bdh.language.text.config import DatasetConfig
from bdh.training.loggers.console import SummarySink
from bdh.training.loggers.plots import CurvesSink
from bdh.training.run_folder import RunFolder


def overlap(folder: Path, count: int) -> str:
    """Half of the files validate."""
    for index in range(count):
        (folder / f"{'ab'[index % 2]}{index}.txt").touch()
    began = time.process_time()
    source = sources.locate(DatasetConfig(type="files", path=str(folder), validation_files=(f"{folder}/b*",)))
    return f"{len(source.train):,} + {len(source.validation):,} files: {time.process_time() - began:.1f} s"


def resuming(folder: Path, count: int) -> str:
    """All that a resumed command does with the lines."""
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(count):
            print(json.dumps({"step": step, "split": "train", "epoch": 1, "loss": 1 / (step + 1)}), file=file)
    run, began, before = RunFolder(folder), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run.rewind(count)
    CurvesSink(run.path / "curves.png", run.history()), SummarySink(run.path, run.history())
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return f"{count:,} lines: {time.process_time() - began:.1f} s, and the peak memory grew by {grown:.0f} MB"


for measure, count in ((resuming, 100_000), (resuming, 1_000_000), (overlap, 10_000), (overlap, 100_000)):
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(Path(scratch), count), flush=True)
