"""Sinks that write metrics.jsonl, TensorBoard events and samples."""

import io
import json
import socket
import time

import numpy as np
from etils import epath
from PIL import Image

from bdh.runtime.buckets import Log
from bdh.runtime.files import is_remote, write_atomically
from bdh.training.events import End, Item, Record, Sink, Start
from bdh.training.task import Artifact

_FRAME_MILLISECONDS, _ANIMATION_MILLISECONDS = 700, 12_000  # at most
_PALETTE_PIXELS = 200_000  # that a GIF's palette is chosen from; all of a long animation's would take minutes


class LogSink(Sink):
    def __init__(self, path: epath.Path) -> None:
        self._log = Log(path, batched=is_remote(path))

    def on_item(self, event: Item) -> None:
        self._log.flush_if_due()

    def on_end(self, event: End) -> None:
        self._log.flush()


class JsonLinesSink(LogSink):
    def on_record(self, record: Record) -> None:
        self._log.append(json.dumps(record, allow_nan=False).encode() + b"\n")


def pixels(values: np.ndarray) -> np.ndarray:
    return np.round(np.clip(np.nan_to_num(np.asarray(values)), 0, 1) * 255).astype(np.uint8)


def encode(value: Artifact) -> tuple[str, bytes]:
    if isinstance(value, str):
        return "txt", value.encode()
    data = io.BytesIO()
    if value.ndim == 3:
        Image.fromarray(pixels(value)).save(data, "PNG")
        return "png", data.getvalue()
    frames = pixels(value)
    # One palette for all frames, chosen by coverage: the default gives small bright things the wrong colour.
    colours = frames.reshape(1, -1, frames.shape[-1])
    if colours.shape[1] > _PALETTE_PIXELS:
        colours = colours[:, np.random.default_rng(0).integers(colours.shape[1], size=_PALETTE_PIXELS)]
    palette = Image.fromarray(colours).quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1)
    first, *rest = (Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    duration = max(min(_FRAME_MILLISECONDS, _ANIMATION_MILLISECONDS // len(frames)), 50)
    first.save(data, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return "gif", data.getvalue()


class ArtifactSink(Sink):
    """Writes `<name>-<step>.txt`, `.png` or `.gif`."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder

    def on_artifact(self, step: int, name: str, value: Artifact) -> None:
        suffix, data = encode(value)
        write_atomically(self._folder / f"{name}-{step:07d}.{suffix}", data)


class TensorBoardSink(LogSink):
    """Writes events directly. tensorboardX's writers hang on a full disk, and upload thrice in a row when closed."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}")

    def on_start(self, event: Start) -> None:
        import tensorboardX  # slow to import, so done here, beside the first compilation

        self._summaries, self._protos = tensorboardX.summary, tensorboardX.proto.event_pb2
        self._checksum = tensorboardX.record_writer.masked_crc32c
        self._write(0, file_version="brain.Event:2")
        # A start hides what an earlier process wrote beyond the checkpoint.
        self._write(event.step + 1, session_log=self._protos.SessionLog(status=self._protos.SessionLog.START))

    def _write(self, step: int, **contents: object) -> None:
        """A TFRecord: the length and the event, each followed by its checksum."""
        event = self._protos.Event(wall_time=time.time(), step=step, **contents).SerializeToString()
        parts = len(event).to_bytes(8, "little"), event
        self._log.append(b"".join(part + self._checksum(part).to_bytes(4, "little") for part in parts))

    def on_record(self, record: Record) -> None:
        for name, value in record.items():
            if name not in ("step", "split", "epoch") and value is not None:
                self._write(record["step"], summary=self._summaries.scalar(f"{record['split']}/{name}", value))

    def on_artifact(self, step: int, name: str, value: Artifact) -> None:
        if isinstance(value, str):
            summary = self._summaries.text(name, "    " + value.replace("\n", "\n    "))  # a Markdown code block
        else:
            summary = self._summaries.image(name, pixels(value if value.ndim == 3 else value[-1]), dataformats="HWC")
        self._write(step, summary=summary)
