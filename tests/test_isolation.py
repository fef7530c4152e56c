"""Loading and applying a model changes nothing else in the program that does it."""

import json
import subprocess
import sys

import pytest

from tests.helpers import DATA

PROGRAM = """
import ctypes, json, logging, os, random, signal, sys, warnings
import jax, numpy, PIL.Image

calls, library = [], ctypes.CDLL
class Spy(library):
    def __getattr__(self, name):
        calls.append(name)
        return super().__getattr__(name)
ctypes.CDLL = Spy

def settings():
    return {
        "environment": dict(os.environ),
        "jax": {name: repr(value) for name, value in jax.config.values.items()},
        "process": {
            "allocator": "mallopt" in calls,
            "root logger": repr((logging.root.handlers, logging.root.level)),
            "signals": repr([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]),
            "path": list(sys.path),
            "random": hash((random.getstate(), numpy.random.get_state()[1].tobytes())),
            "pixels": PIL.Image.MAX_IMAGE_PIXELS,
        },
    }

before = settings()
import bdh
lm = bdh.load(sys.argv[1] + "/language")
lm.generate("3 dr", max_tokens=2), lm.score("3 dr")
bdh.load(sys.argv[1] + "/mae").embed(sys.argv[1] + "/images/val/a/6.png")
after = settings()
changed = [name for group in after for name, value in after[group].items() if before[group].get(name) != value]
print(json.dumps({"changed": changed, "devices": jax.device_count()}))
"""


@pytest.mark.thorough
def test_loading_and_using_a_run_leaves_the_process_as_it_was(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    result = subprocess.run([sys.executable, "-c", PROGRAM, DATA / "format_1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"changed": [], "devices": 1}
