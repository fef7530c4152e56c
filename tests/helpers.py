import contextlib
import http.server
import json
import string
import threading
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import bdh

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"

TEXT = "".join(f"{count} dragons hatch from {count * 7 % 10} eggs.\n" for count in range(120))

TINY = {
    "dataset": {"type": "text", "text": TEXT},
    "model": {"n_layer": 1, "n_embd": 16, "n_head": 2, "mlp_internal_dim_multiplier": 2, "dropout": 0.1},
    "training": {"block_size": 16, "batch_size": 4, "max_iters": 12, "log_frequency": 1, "eval_frequency": 4},
    "optimizer": {"learning_rate": 0.01, "lr_schedule": {"warmup_steps": 2}},
    "generation": {"prompt": "3 dragons", "max_tokens": 0},
    "runtime": {"mesh": {"data": 1, "neuron": 1}},
}

LANGUAGE = TINY | {  # for the docs' examples, which use a second round and any letter
    "model": TINY["model"] | {"n_layer": 2},
    "dataset": {"type": "text", "text": string.printable + TEXT},
}

TINY_VISION = {
    "dataset": {"max_records": 24},
    "vision": {
        "image_size": 16,
        "patch_size": 8,
        "patch_embed_mode": "linear",
        "embed_dim": 8,
        "n_head": 1,
        "steps": 1,
    },
    "training": {"batch_size": 8, "max_iters": 6, "log_frequency": 1},
    "optimizer": {"type": "adamw", "learning_rate": 0.01, "lr_schedule": None},
    "runtime": {"mesh": {"data": 1, "neuron": 1}},
}

GLIMPSES = {"type": "saccade", "num_glimpses": 2, "glimpse_size": 4, "glimpse_patch_size": 2, "inner_steps": 1}
TINY_SACCADE = [
    {**TINY_VISION, "vision": {"image_size": 16, "embed_dim": 8, "n_head": 1, "patch_embed_mode": "linear"}},
    {"mode": {**GLIMPSES, "memory": "synapses", "classify_weight": 1}, "training.max_iters": 2},
]


def tiny(changes=None):
    return bdh.load_config(TINY, changes or {})


def assert_close(actual, expected, tolerance=1e-4):
    """Leaf by leaf, relative to the leaf's largest value."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape
        assert np.isfinite(got).all()
        assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max()


def assert_identical(actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes()


def official(prefix="weights/"):
    with np.load(DATA / "official_bdh.npz") as golden:
        return {name.removeprefix(prefix): golden[name] for name in golden if name.startswith(prefix)}


@contextlib.contextmanager
def serving(respond):
    """A server on loopback. `respond(path)` gives (status, headers, body)."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self.path)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def write_teacher():
    """A DINOv2 checkpoint with one narrow block and random weights."""
    width, rng = 12, np.random.default_rng(0)
    shapes = {"embeddings.cls_token": (1, 1, width), "embeddings.position_embeddings": (1, 10, width)}
    block = {f"attention.attention.{name}": (width, width) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (width, width), "mlp.fc1": (48, width), "mlp.fc2": (width, 48)}
    affine = {
        f"encoder.layer.0.{name}": shape for name, shape in {**block, "norm1": (width,), "norm2": (width,)}.items()
    }
    for name, shape in {
        **affine,
        "layernorm": (width,),
        "embeddings.patch_embeddings.projection": (width, 3, 4, 4),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes |= {f"encoder.layer.0.layer_scale{number}.lambda1": (width,) for number in (1, 2)}
    Path("teacher").mkdir()
    tensors = {name: 0.5 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, "teacher/model.safetensors")
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4, "image_size": 12}
    Path("teacher/config.json").write_text(json.dumps({"model_type": "dinov2", **sizes}))
