"""A profile of chosen steps, for TensorBoard or Perfetto."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import jax
from etils import epath

logger = logging.getLogger(__name__)


class Profiler:
    """`steps` are the first and the last to trace, counted from 1, or nothing."""

    def __init__(self, steps: tuple[int, ...], folder: epath.Path, start: int, total: int) -> None:
        self.edges: tuple[int, ...] = (
            (steps[0] - 1, steps[-1]) if steps else ()
        )  # in steps done; no dispatch may cross one
        self._folder, self._tracing = folder, False
        if steps and (steps[0] > total or steps[-1] <= start < total):
            logger.warning("training.profile_steps is ignored: this takes steps %d to %d", start + 1, total)

    @contextlib.contextmanager
    def around(self, done: int, count: int, wait: Callable[[], None]) -> Iterator[None]:
        """For a dispatch of `count` steps. `wait` returns when the device is idle."""
        if not (self.edges and self.edges[0] <= done < self.edges[1]):
            yield
            return
        if not self._tracing:
            wait()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would drown the operations
            jax.profiler.start_trace(str(self._folder), profiler_options=options)
            self._tracing = True
        with jax.profiler.StepTraceAnnotation("train", step_num=done + 1):
            yield
        if done + count >= self.edges[1]:
            wait()
            self.stop()

    def stop(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            logger.info("The profile is in %s", self._folder)
