"""A run folder: making one, recognizing one, and deciding whether a command may resume it."""

import collections
import contextlib
import dataclasses
import datetime
import itertools
import json
import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from etils import epath

from bdh.config import build, in_effect, to_dict
from bdh.config.code import Inert
from bdh.config.layers import Layer, binding_differences, nest
from bdh.errors import Error, first_line, import_extra
from bdh.migration import first_lineage, migrate, migrate_identity
from bdh.runtime import locks
from bdh.runtime.buckets import entries
from bdh.runtime.files import is_remote, write_atomically, writing
from bdh.runtime.listing import is_stray
from bdh.training import checkpoints, stored_code
from bdh.training.config import RunConfig
from bdh.training.events import Record
from bdh.training.lineage import FILE, Lineage

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

CUSTOM = "custom"  # the task of a run that was given one
IMPORTED = "imported"  # stands for the data of a run whose weights were trained elsewhere

RESULTS = {"config.json", "vocab.json", "code", "samples", "profile", "curves.png", "report.html", "wandb_id.txt"}
RESULTS |= {"metrics.jsonl", "costs.jsonl", "starts.jsonl", "classes.json", FILE}
WRITTEN = {*RESULTS, "run.json", "checkpoints", "wandb", *locks.FILES}
LENGTH_KEYS = ("training.max_iters", "training.epochs")


@dataclasses.dataclass(frozen=True)
class Identity:
    """What run.json holds."""

    task: str  # the config's kind, or CUSTOM
    data: str  # the task's fingerprint
    total_steps: int
    format_version: int = checkpoints.FORMAT_VERSION
    subclass: str = ""  # the name of the user's subclass of the language task
    named_task: bool = False  # whether `task.type` names code


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        if is_remote(path):
            if not os.fspath(path).startswith("gs://"):
                raise Error(f"the workdir {path} is neither a folder nor a gs:// URL; mount other stores as folders")
            import_extra("gcsfs", "gcs", f"the workdir {path}")
        self.path = epath.Path(path if is_remote(path) else Path(path).expanduser().resolve())  # absolute, for Orbax
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.costs = self.path / "costs.jsonl"
        self.starts = self.path / "starts.jsonl"

    @classmethod
    def fresh(cls, kind: str) -> "RunFolder":
        """Makes a new, empty folder under runs/."""
        name = f"{kind}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
        with writing("runs"):
            Path("runs").mkdir(exist_ok=True)
            for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
                with contextlib.suppress(FileExistsError):
                    Path("runs", name + suffix).mkdir()
                    break
        return cls(Path("runs", name + suffix))

    def _json(self, name: str) -> Layer:
        try:
            values = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise Error(f"{self.path / name} cannot be read: {first_line(error)}") from error
        if not isinstance(values, dict):
            raise Error(f"{self.path / name} is damaged: it holds no JSON object")
        return values

    def identity(self) -> Identity:
        if not (self.path / "run.json").exists():
            reason = "it has no run.json" if self.path.exists() else "it does not exist"
            raise Error(f"{self.path} is not a run folder: {reason}")
        values = self._json("run.json")
        checkpoints.check_version(values.get("format_version"), self.path)
        try:
            return Identity(**migrate_identity(values))
        except TypeError as error:
            raise Error(f"{self.path / 'run.json'} is damaged: {error}") from error

    def stored_config(self) -> Layer:
        identity, config = self.identity(), migrate(nest(self._json("config.json")))
        if (
            isinstance(task := config.get("task"), dict)
            and isinstance(task.get("type"), str)
            and not identity.named_task
        ):
            task["type"] = Inert(task["type"])
        return config

    def class_names(self) -> list[str]:
        """Empty where a run has stored none."""
        if not (path := self.path / "classes.json").exists():
            return []
        try:
            names = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise Error(f"{path} cannot be read: {first_line(error)}") from error
        if not isinstance(names, list):
            raise Error(f"{path} is damaged: it holds no list of names")
        return list(map(str, names))

    def lineage(self) -> Lineage:
        data, recorded = self.identity().data, (self.path / FILE).exists()
        try:
            return Lineage(**self._json(FILE) if recorded else first_lineage(None if data == IMPORTED else data))
        except TypeError as error:
            raise Error(f"{self.path / FILE} is damaged: {error}") from error

    def has_checkpoint(self) -> bool:
        return self.path.is_dir() and bool(checkpoints.saved_steps(self.checkpoints))

    def check_place(self) -> None:
        """Refuses a folder that is neither empty nor a run. Changes nothing."""
        checkpoints.check_path(self.checkpoints)
        if self.path.exists() and not self.path.is_dir():
            raise Error(f"the workdir {self.path} is a file; name a folder")
        if (self.path / "run.json").exists():
            self.identity()
        elif self.path.exists() and not all(is_stray(entry.name) for entry in entries(self.path)):
            raise Error(f"{self.path} has files but is not a run folder; choose a new or empty --workdir")

    def check(self, config: RunConfig) -> None:
        """Also refuses another config's run."""
        self.check_place()
        if not self.has_checkpoint():
            return
        identity = self.identity()
        if identity.data == IMPORTED:
            raise self._refusal("it holds imported or merged weights, and no optimizer state", resumable=False)
        stored = self.stored_config()
        if stored.get("kind") != config.kind:
            raise self._refusal(f"it is a {stored.get('kind')} run")
        if changes := stored_code.changes(self.path, stored, config):
            raise self._refusal("; ".join(changes))
        # The parts are the same, so the present ones stand in for the stored ones, which must not run.
        parts = {key: config.at(key) for key in stored_code.named(stored)}
        differences = binding_differences(in_effect(build(type(config), nest({**stored, **parts}))), in_effect(config))
        changes = [
            f"{key} was {old!r}, is {new!r}" for key, (old, new) in differences.items() if key not in LENGTH_KEYS
        ]
        if changes:
            raise self._refusal("; ".join(changes))

    def check_task(self, task: str, subclass: str) -> None:
        stored = self.identity() if self.has_checkpoint() else None
        if stored and (stored.task, stored.subclass) != (task, subclass):
            raise self._refusal(f"its task was {stored.subclass or stored.task}, is {subclass or task}")

    def check_identity(self, identity: Identity, config: RunConfig) -> None:
        if not self.has_checkpoint():
            return
        self.check_task(identity.task, identity.subclass)
        stored = self.identity()
        if stored.data != identity.data:
            elsewhere = self.stored_config()["dataset"] != json.loads(json.dumps(to_dict(config)["dataset"]))
            raise self._refusal("the content of the dataset or its vocabulary has changed", resumable=elsewhere)
        if identity.total_steps < stored.total_steps:
            raise self._refusal(
                f"training.max_iters and training.epochs may only grow (from {stored.total_steps} steps), "
                f"not shrink to {identity.total_steps}"
            )

    def _refusal(self, reason: str, resumable: bool = True) -> Error:
        lines, place = [f"cannot resume {self.path}: {reason}"], shlex.quote(str(self.path))
        if resumable:
            identity, named = self.identity(), stored_code.named(self.stored_config())
            trust = any(stored_code.needs_trust(key, text) for key, text in named.items())
            command = f"bdh train --workdir={place}{' --trust_code' * trust}"
            if (identity.task == CUSTOM or identity.subclass) and not identity.named_task:
                command = f"bdh.train(workdir={str(self.path)!r}, task=your_task{', trust_code=True' * trust})"
            lines.append(f"To resume it with its own config: {command}")
        lines.append(f"To start from its weights, use another --workdir with --config.training.init_from={place}")
        return Error("\n".join(lines))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locks.claimed(self.path))
            except TimeoutError:
                raise Error(f"{self.path} is in use by another run; stop it, or choose another --workdir") from None
            yield

    def identify(self, identity: Identity) -> None:
        """This comes first: run.json marks the folder as ours."""
        write_atomically(self.path / "run.json", json.dumps(dataclasses.asdict(identity), indent=2) + "\n")

    def describe(self, config: RunConfig, identity: Identity, files: Mapping[str, str]) -> None:
        """Writes what says how the run was made."""
        self.identify(identity)
        write_atomically(self.path / "config.json", json.dumps(to_dict(config), indent=2) + "\n")
        contents: dict[str, str | bytes] = {**files, **stored_code.files(config)}
        for name, content in contents.items():
            write_atomically(self.path / name, content)
        for draft in () if is_remote(self.path) else Path(self.path).glob(".*.partial"):  # of a killed process
            draft.unlink(missing_ok=True)

    def history(self) -> Iterator[Record]:
        return (record for record in self.lines(self.metrics) if "split" in record)

    def lines(self, path: epath.Path) -> Iterator[Record]:
        """Those of one of its .jsonl files, without any that a crash tore."""
        if not path.exists():
            return
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    record = json.loads(line)
                    if isinstance(record, dict) and "step" in record:
                        yield record

    def last_line(self, path: epath.Path) -> Record | None:
        return next(iter(collections.deque(self.lines(path), maxlen=1)), None)

    def set_aside(self) -> None:
        """Before a run starts afresh where one has left results but no checkpoint, moves those into a subfolder."""
        if self.has_checkpoint() or next(self.history(), None) is None:
            return
        earlier = next(path for number in itertools.count(1) if not (path := self.path / f"earlier-{number}").exists())
        with writing(earlier):
            found = [each for each in entries(self.path) if each.name in RESULTS or each.name.startswith("events.out.")]
            earlier.mkdir()
            for entry in sorted(found, key=lambda entry: entry == self.metrics):  # which goes last, in case of a kill
                entry.rename(earlier / entry.name)
        logger.warning("%s had results but no checkpoint; they are now in %s", self.path, earlier.name)

    def rewind(self, step: int, validating: bool = False) -> None:
        """Drops the lines that were written after a checkpoint, since they are about to be written again."""

        def settled(record: Record) -> bool:
            return record["step"] < step or (
                record["step"] == step and not (validating and record.get("split") == "valid")
            )

        for path in (self.metrics, *[self.costs] * self.costs.exists()):
            self._write_lines(path, filter(settled, self.lines(path)))

    def note_start(self, record: Record) -> None:
        self._write_lines(self.starts, [*self.lines(self.starts), record])

    def _write_lines(self, path: epath.Path, records: Iterable[Record]) -> None:
        write_atomically(path, (json.dumps(record).encode() + b"\n" for record in records))
