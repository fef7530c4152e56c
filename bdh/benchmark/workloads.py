"""The contenders. Each sets itself up and returns a function that does some work and says how much.

Imports are local, so that a PyTorch process carries no JAX and its memory is its own.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from bdh.benchmark.cases import VOCABULARY, Glimpses, Shape

Work = Callable[[], int]


def _random_tokens(*size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=size)


def start_jax(backend: str) -> list[Any]:
    import jax

    from bdh.runtime import process
    from bdh.runtime.config import RuntimeConfig

    devices = process.start(RuntimeConfig(backend=backend))
    devices = devices if devices[0].platform == "cpu" else devices[:1]  # as PyTorch has: all cores, or one accelerator
    jax.config.update("jax_enable_compilation_cache", False)  # compile times are cold
    jax.config.update("jax_default_device", devices[0])
    return devices


def matmul(_: Shape, backend: str) -> Work:
    """Large square products in the model's dtype, on the model's devices. It counts FLOPs."""
    import jax

    from bdh.layer.chips import product_dtype
    from bdh.layer.products import einsum

    devices, side = start_jax(backend), 2048 if backend == "cpu" else 8192
    dtype = product_dtype("auto")
    square = jax.jit(lambda matrix: einsum("ik,kj->ij", matrix, matrix, dtype))
    values = np.random.default_rng(0).normal(size=(side, side)).astype(dtype)
    matrices = [jax.device_put(values, device) for device in devices]
    return lambda: 2 * side**3 * len(jax.block_until_ready([square(matrix) for matrix in matrices]))


def training(shape: Shape, backend: str, **changes: Any) -> Work:
    """The very step that `bdh train` runs, with dropout and AdamW."""
    import jax

    from bdh.config import build
    from bdh.language.config import LanguageConfig
    from bdh.language.task import NextTokenTask
    from bdh.language.text.corpus import Corpus
    from bdh.language.text.windows import TextWindows
    from bdh.language.tokenizers import ByteTokenizer
    from bdh.training.batches import Share
    from bdh.training.trainer import Trainer

    devices = start_jax(backend)
    model = {**shape.model_options(), **changes}
    config = build(LanguageConfig, {"model": model, "training": {"batch_size": shape.rows, "block_size": shape.length}})
    text = _random_tokens(shape.rows * shape.length + 1)
    corpus = Corpus(text, text, np.zeros(1, int), ByteTokenizer(), ())
    task = NextTokenTask(config, TextWindows(corpus, config.training.block_size, config.training.carry_state))
    trainer, batch = Trainer(task, config, devices), Share(task.train_data().batch(shape.rows)[0], shape.rows)
    state = trainer.initial_state()

    def step() -> int:
        nonlocal state
        state, metrics = jax.block_until_ready(trainer.train(state, batch))
        return int(metrics["count"])

    return step


tuned = training
autodiff = functools.partial(training, fused_kernels=False)


def recurrent(shape: Shape, backend: str) -> Work:
    """Sampling after a prompt of `length` tokens."""
    import jax

    from bdh.language.model import BDH, BDHConfig
    from bdh.language.sampling import GenerationConfig, Sampler
    from bdh.language.tokenizers import ByteTokenizer

    start_jax(backend)
    model, prompt = BDH(BDHConfig(**shape.model_options())), _random_tokens(1, shape.length)
    variables = jax.jit(model.init)(jax.random.key(0), prompt[:, :1])
    bursts = Sampler(model, ByteTokenizer()).tokens(
        variables, prompt.tolist(), GenerationConfig(max_tokens=-1, top_k=3)
    )
    return lambda: next(bursts).size


def _glimpses(shape: Glimpses, backend: str, direct: bool) -> Work:
    from bdh.benchmark import glimpses
    from bdh.vision.saccade.foveation import glimpse

    start_jax(backend)
    return glimpses.looking(glimpses.direct_glimpse if direct else glimpse, shape)


gather = functools.partial(_glimpses, direct=False)
map_coordinates = functools.partial(_glimpses, direct=True)


def torch_dtype(device: str) -> Any:
    """What `model.dtype=auto` is there."""
    import torch

    if device == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _torch_setup(shape: Shape, backend: str) -> tuple[Any, Any, Callable[[], Any]]:
    """The model, tokens, and a context that multiplies in the dtype that ours would.

    It is called as the official code computes: with the whole score matrix, and without a state.
    """
    import torch

    from bdh.pytorch.torch_bdh import BDH, Options

    device = "cpu" if backend == "cpu" else "cuda"
    sizes = (VOCABULARY, shape.layers, shape.width, shape.heads, shape.neurons // shape.heads)
    model = BDH(Options(*sizes, dropout=shape.dropout)).to(device)
    precision = functools.partial(torch.autocast, device, torch_dtype(device)) if device != "cpu" else nullcontext
    return model, torch.tensor(_random_tokens(shape.rows, shape.length + 1), device=device), precision


def _torch_training(shape: Shape, backend: str, compiled: bool) -> Work:
    import torch

    model, tokens, precision = _torch_setup(shape, backend)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    scaler = torch.amp.GradScaler(enabled=torch_dtype(tokens.device.type) == torch.float16)

    def loss(tokens: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0].flatten(0, 1), tokens[:, 1:].flatten())

    forward = torch.compile(loss) if compiled else loss

    def step() -> int:
        with precision():
            value = forward(tokens)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        value.item()  # waits for the device
        return shape.rows * shape.length

    return step


torch_eager = functools.partial(_torch_training, compiled=False)
torch_compiled = functools.partial(_torch_training, compiled=True)


def torch_decode(shape: Shape, backend: str) -> Work:
    """Each token recomputes its whole prefix, as in the official code."""
    import torch

    model, tokens, precision = _torch_setup(shape, backend)
    model.eval()

    def token() -> int:
        with torch.no_grad(), precision():
            best = model(tokens[:, :-1])[0][:, -1].topk(3)
            best.indices.gather(1, best.values.float().softmax(-1).multinomial(1)).item()
        return 1

    return token
