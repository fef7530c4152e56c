"""A language model as a folder that Hugging Face's transformers opens, where neither bdh nor JAX is installed."""

import importlib.resources
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from bdh.language.hub_tokenizers import tokenizer_files
from bdh.language.model import refuse_variant
from bdh.language.trained import LanguageModel
from bdh.layer import stock
from bdh.layer.positions import pope

_SERVES: stock.Allowed = {
    "activation": ("relu", "gelu", "identity", "top_k"),
    "share_weights": None,
    "shifted_heads": None,
}
_CODE = ("modeling_bdh.py", "torch_bdh.py")
_TURN = 2.0**40  # as in torch_bdh.py, which needs PyTorch to be imported

_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [bdh, dragon-hatchling]
---

# A Dragon Hatchling language model

A [BDH](https://arxiv.org/abs/2509.26507) model with {parameters:,} parameters: {n_layer} rounds,
{total:,} neurons in {n_head} heads, and a width of {n_embd}.
Its tokenizer is of the type `{tokenizer}`, and its position scheme is `{scheme}`. {training}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)
inputs = tokenizer(["The", "Once"], return_tensors="pt", padding=True)
print(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=50), skip_special_tokens=True))
```

It needs only `torch` and `transformers` 5. It runs `modeling_bdh.py` and `torch_bdh.py`, from this folder.
Its cache has a fixed size, so a token costs the same at any position. Give `labels` to get a loss for fine-tuning.
With subwords, end a prompt without a space, since the next word brings its own.
"""


def _options(lm: LanguageModel) -> dict[str, Any]:
    """The fields of `torch_bdh.Options`."""
    config, rotate = lm.model.config, lm.model.config.scheme.rotate
    same = "n_layer n_embd n_head neurons slopes shifted_heads share_weights activation relu_threshold dropout"
    return {
        **{name: getattr(config, name) for name in same.split()},
        "vocab_size": len(lm.variables["params"]["embed"]),
        "rotation": None if rotate is None else "pope" if rotate is pope else "rope",
        "most_active": config.most_active,
    }


def _tensors(lm: LanguageModel) -> dict[str, np.ndarray]:
    variables, config = jax.device_get(lm.variables), lm.model.config
    params, layer = variables["params"], variables["params"]["layer"]
    turns = np.asarray(variables["constants"]["layer"]["frequencies"], float)
    tensors = {"embed.weight": params["embed"], "lm_head.weight": params["lm_head"].T}
    tensors["frequencies"] = np.rint(turns % 1 * _TURN).astype(np.int64)
    for number, own in enumerate(
        [layer] if config.share_weights else [layer[f"layer_{n}"] for n in range(config.n_layer)]
    ):
        own = {**own, "decoder": own["decoder"].reshape(-1, config.n_embd)}
        tensors |= {f"blocks.{number}.{name}": array for name, array in own.items()}
    return {f"model.{name}": np.ascontiguousarray(array) for name, array in tensors.items()}


def files(lm: LanguageModel, valid: Mapping[str, Any] | None) -> dict[str, str | bytes]:
    """The folder's content. `valid` is the run's validation at this step, for the model card."""
    refuse_variant(lm.model, "--format=transformers", **_SERVES)
    options, tensors, tokenizer = _options(lm), _tensors(lm), lm.tokenizer
    end = tokenizer.end_token() if lm._config.dataset.marks_ends else None
    definition, settings, pad = tokenizer_files(tokenizer, end)
    ids = {"pad_token_id": pad if end is None else end, "eos_token_id": end}
    never = {*tokenizer.unused, *range(tokenizer.vocab_size, options["vocab_size"])} - {end}
    classes = {"AutoConfig": "modeling_bdh.BDHConfig", "AutoModelForCausalLM": "modeling_bdh.BDHForCausalLM"}
    about = {"model_type": "bdh", "architectures": ["BDHForCausalLM"], "auto_map": classes, "dtype": "float32"}
    tables = {
        "config.json": about | {"tie_word_embeddings": False} | options | ids,
        "generation_config.json": ids | ({"suppress_tokens": sorted(never)} if never else {}),
        "tokenizer.json": definition,
        "tokenizer_config.json": settings,
    }
    training = f"These are the weights of step {lm.step:,}, from rows of {lm._config.training.block_size:,} tokens."
    if valid and valid.get("loss") is not None:
        training += f" The loss on the run's validation split was {valid['loss']:.3f} nats a token."
    card = _CARD.format(
        **options,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(lm.variables["params"])),
        total=options["n_head"] * options["neurons"],
        tokenizer=lm._config.dataset.tokenizer.type,
        scheme=lm.model.config.rotary_embedding,
        training=training if lm.step else "",
    )
    return {
        **{name: json.dumps(table, indent=1) for name, table in tables.items()},
        **{name: importlib.resources.files("bdh.pytorch").joinpath(name).read_bytes() for name in _CODE},
        "model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}),
        "README.md": card,
    }
