"""One contender in a process of its own. It answers each line on standard input with a line of JSON."""

import functools
import json
import sys
import time
from typing import Any

from bdh.benchmark import workloads
from bdh.benchmark.cases import CASES, VARIANTS

_ROUND_SECONDS = 0.5  # at least


def _peak_bytes(backend: str) -> int:
    if backend == "cpu":
        if sys.platform == "win32":  # which has no such count
            return 0
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if "torch" in sys.modules:
        return sys.modules["torch"].cuda.max_memory_allocated()
    return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in sys.modules["jax"].devices())


def _answer(**values: Any) -> None:
    print("\nresult", json.dumps(values), flush=True)


def main(case: str, contender: str, backend: str) -> None:
    shape: Any = CASES[case].shape
    name, _, length = contender.partition("@")
    make: Any = (
        functools.partial(workloads.training, **VARIANTS[name]) if name in VARIANTS else getattr(workloads, name)
    )
    work = make(shape._replace(length=int(length)) if length else shape, backend)
    began = time.perf_counter()
    work()
    _answer(first_seconds=time.perf_counter() - began)
    for _ in sys.stdin:
        began, done = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < _ROUND_SECONDS:
            done += work()
        _answer(speed=done / elapsed, peak_bytes=_peak_bytes(backend))


if __name__ == "__main__":
    main(*sys.argv[1:])
