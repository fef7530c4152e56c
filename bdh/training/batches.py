"""Reading batches ahead of the device. A batch is a function of (seed, step) alone."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import grain

# Threads, not processes: a worker that imports JAX takes accelerator memory.
_THREADS = min(os.cpu_count() or 1, 16)
_READ = grain.ReadOptions(num_threads=_THREADS, prefetch_buffer_size=_THREADS + 2)


@contextlib.contextmanager
def reading(batches: grain.MapDataset) -> Iterator[Iterator[Any]]:
    iterator = iter(batches.to_iter_dataset(_READ))
    try:
        yield iterator
    finally:
        iterator.close()


def train_batches(stream: grain.MapDataset, batch_size: int, first: int, stop: int) -> grain.MapDataset:
    """The batches of steps `first` to `stop` − 1."""
    return stream[first * batch_size : stop * batch_size].batch(batch_size)


def valid_batches(examples: grain.MapDataset, batch_size: int, most: int | None) -> grain.MapDataset:
    """Every example once, or at most `most` batches of examples spread evenly over the split."""
    wanted = (most or math.inf) * batch_size
    if len(examples) > wanted:
        whole = examples
        examples = grain.MapDataset.range(int(wanted)).map(lambda index: whole[index * len(whole) // int(wanted)])
    return examples.batch(batch_size)
