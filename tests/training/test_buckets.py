"""Runs in a gs:// folder, through the real gcsfs, Orbax and TensorStore, against an imitation on loopback."""

import itertools
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from etils import epath
from orbax.checkpoint._src.path import gcs_utils
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

import bdh
from bdh.runtime import buckets
from bdh.training import checkpoints
from bdh.training.events import Item
from bdh.training.loggers.files import JsonLinesSink
from tests.bucket import Bucket
from tests.helpers import assert_identical, tiny

pytestmark = pytest.mark.thorough

RUN = "gs://bucket/run"


@pytest.fixture(scope="module")
def _service():
    """Leaves the clients no way off this machine: no search for credentials, no probe, no other endpoint."""
    with Bucket().serving() as bucket, pytest.MonkeyPatch.context() as patch:
        address = bucket.url.removeprefix("http://")
        for name, value in {
            "STORAGE_EMULATOR_HOST": bucket.url,
            "TENSORSTORE_GCS_HTTP_URL": bucket.url,  # read once in a process
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        }.items():
            patch.setenv(name, value)
        from gcsfs.core import GCSFileSystem

        client = GCSFileSystem(token="anon", endpoint_url=bucket.url, skip_instance_cache=True)
        patch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda _: client)
        patch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
        patch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
        yield bucket, client


@pytest.fixture
def bucket(_service):
    bucket, client = _service
    bucket.objects.clear()
    bucket.writes.clear()
    client.invalidate_cache()
    return bucket


def train(steps, workdir=RUN, **options):
    changes = {"max_iters": steps, "eval_frequency": 0, "checkpoint_frequency": 2, "keep_checkpoints": 2}
    return bdh.train(tiny({"training": changes, "optimizer.lr_schedule": None}), workdir, **options)


def upload(bucket, folder):
    """As another machine would, unseen by this process's client."""
    bucket.objects.clear()
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    bucket.objects |= {f"run/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in files}


def add_placeholders(bucket):
    bucket.objects |= {f"{folder}/": b"" for name in bucket.objects for folder in Path(name).parents[:-1]}


def test_a_run_resumes_among_placeholders_and_past_damage_as_it_does_on_disk(bucket):
    unbroken = train(8, "unbroken")
    train(4)
    add_placeholders(bucket)
    for name in [name for name in bucket.objects if name.startswith("run/checkpoints/4/training/")]:
        del bucket.objects[name]
    resumed = train(8)
    assert_identical(resumed.state, unbroken.state)
    assert [record["loss"] for record in resumed.history] == [record["loss"] for record in unbroken.history]
    left = {name.split("/")[2].partition("-")[0] for name in bucket.objects if name.startswith("run/checkpoints/")}
    assert left == {"", "4.damaged", "6", "8"}


def test_a_reader_sees_what_another_machine_saves_and_prunes(bucket):
    for steps in (2, 8):
        train(steps, "elsewhere")
        upload(bucket, "elsewhere")
        assert bdh.load(RUN).step == steps


def test_listing_steps_hides_no_later_checkpoint_from_orbax(bucket):
    folder = epath.Path(RUN, "checkpoints")
    bucket.objects["run/checkpoints/2/commit_success.txt"] = b""
    assert checkpoints.saved_steps(folder) == [2]
    bucket.objects["run/checkpoints/4/_CHECKPOINT_METADATA"] = b"{}"  # the leader begins to save
    assert (folder / "4").exists()


def test_a_step_that_another_process_removed_can_be_saved_again(bucket):
    folder, variables = epath.Path(RUN, "checkpoints"), {"params": {"w": np.ones(2, np.float32)}}
    checkpoints.save_variables(folder, variables)
    checkpoints.load_variables(folder, "latest")
    bucket.objects.clear()
    checkpoints.save_variables(folder, variables)
    assert checkpoints.saved_steps(folder) == [0]


def test_a_placeholder_is_no_entry_but_a_namesake_is(bucket):
    bucket.objects["run/"] = b""
    assert buckets.entries(epath.Path(RUN)) == []
    bucket.objects["run/run"] = b"notes"
    assert {entry.name for entry in buckets.entries(epath.Path(RUN))} == {"run"}


def test_no_object_of_ours_is_written_twice_in_a_second(bucket):
    train(6)
    train(8)
    ours = {name: times for name, times in bucket.writes.items() if "/checkpoints/" not in name}
    assert len(ours["run/metrics.jsonl"]) > 2
    assert [name for name, times in ours.items() if any(b - a < 1 for a, b in itertools.pairwise(times))] == []


def test_lines_go_up_in_batches_and_before_their_checkpoint(bucket):
    logged = {}

    class Watcher(bdh.Sink):
        def on_item(self, event):
            if event.split == "train":
                logged[event.step] = [
                    json.loads(line)["step"] for line in bucket.objects["run/metrics.jsonl"].splitlines()
                ]

    train(4, sinks=[Watcher()])
    assert logged[3] == logged[4] == [1, 2]


def test_a_waiting_line_goes_up_without_another_to_push_it(bucket, monkeypatch):
    sink = JsonLinesSink(epath.Path(RUN, "metrics.jsonl"))
    sink.on_record({"step": 1})
    assert not bucket.objects
    monkeypatch.setattr(buckets, "_UPLOAD_SECONDS", 0)
    sink.on_item(Item("train", 2, 1, 2, 9, {}))
    assert bucket.objects == {"run/metrics.jsonl": b'{"step": 1}\n'}


@pytest.mark.parametrize("workdir", [RUN, "run"])
def test_the_events_are_those_that_tensorboardx_would_frame(workdir, bucket):
    run = train(2, workdir)
    [data] = [path.read_bytes() for path in run.workdir.glob("events.out.tfevents.*")]
    events, at, writer = [], 0, RecordWriter("expected")
    while at < len(data):
        [size] = struct.unpack_from("<Q", data, at)
        writer.write(data[at + 12 : at + 12 + size])
        events.append(Event.FromString(data[at + 12 : at + 12 + size]))
        at += size + 16
    writer.close()
    assert data == Path("expected").read_bytes()
    assert events[0].file_version == "brain.Event:2"
    losses = [value.simple_value for event in events for value in event.summary.value if value.tag == "train/loss"]
    np.testing.assert_allclose(losses, [record["loss"] for record in run.history if record["split"] == "train"])


def test_a_folder_made_in_the_console_is_an_empty_workdir(bucket):
    bucket.objects["run/"] = b""
    assert train(2).metrics["train"]["step"] == 2
    bucket.objects = {"run/": b"", "run/notes.txt": b"mine"}
    with pytest.raises(bdh.Error, match="has files but is not a run folder"):
        train(2)
