"""Sending a run's metrics and samples to Weights & Biases."""

import html
import tempfile
import uuid

import numpy as np

from bdh.errors import Error, first_line, import_extra
from bdh.json_types import Json
from bdh.runtime.files import is_remote, write_atomically
from bdh.training.events import End, Record, Sink
from bdh.training.loggers.files import pixels
from bdh.training.run_folder import RunFolder
from bdh.training.task import Artifact


def library() -> Json:
    return import_extra("wandb", "wandb", "training.wandb_project")


class WandbSink(Sink):
    """A resumed run goes on in the same run there. The client's own WANDB_* variables apply."""

    def __init__(self, project: str, folder: RunFolder, config: dict[str, Json]) -> None:
        self._wandb, identity = library(), folder.path / "wandb_id.txt"
        if not identity.exists():
            write_atomically(identity, uuid.uuid4().hex[:12])
        try:
            self._run = self._wandb.init(
                project=project,
                id=identity.read_text().strip(),
                name=folder.path.name,
                config=config,
                dir=tempfile.gettempdir() if is_remote(folder.path) else str(folder.path),
                resume="allow",
                allow_val_change=True,
                reinit="create_new",
            )
        except self._wandb.Error as error:
            raise Error(f"training.wandb_project: {first_line(error)}; log in, or set WANDB_MODE=offline") from error
        self._run.define_metric("*", step_metric="step")  # its own counter may not go back, as a resumed run does

    def on_record(self, record: Record) -> None:
        metrics = {name: value for name, value in record.items() if name not in ("step", "split")}
        self._run.log(
            {"step": record["step"], **{f"{record['split']}/{name}": value for name, value in metrics.items()}}
        )

    def on_artifact(self, step: int, name: str, value: Artifact) -> None:
        if isinstance(value, np.ndarray):
            shown = self._wandb.Image(pixels(value if value.ndim == 3 else value[-1]))
        else:
            shown = self._wandb.Html(f"<pre>{html.escape(value)}</pre>", data_is_not_path=True)
        self._run.log({"step": step, name: shown})

    def on_end(self, event: End) -> None:
        self._run.finish(exit_code=int(event.reason in ("failed", "interrupted")))
