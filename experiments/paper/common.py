"""What the scripts share: flags, the translation model at each size, and writing results."""

import argparse
import dataclasses
import gzip
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bdh

_CPU = {
    "dataset.tokenizer.type": "subword",
    "model": {"rotary_embedding": "rope_alibi", "alibi_slopes": [1.0, 0.4, 0.02, 0.0]},
    "training": {"block_size": 256, "batch_size": 8, "max_iters": 500, "eval_frequency": 0},
    "optimizer": {"type": "muon", "learning_rate": 1.2e-2},
    "generation.max_tokens": 0,
}
_LONG = {  # the paper's optimizer, and as many neurons as an hour of one core allows
    "model": {"n_layer": 3, "n_embd": 64, "mlp_internal_dim_multiplier": 64},
    "training": {"block_size": 128, "batch_size": 4, "max_iters": 6400, "eval_frequency": 400, "eval_batches": 12},
    "optimizer": {"type": "adamw", "learning_rate": 6e-3, "weight_decay": 0.1, "lr_schedule.type": "wsd"},
}
_TEST = {
    "dataset.tokenizer.type": "byte",
    "model": {"n_layer": 2, "n_embd": 16, "n_head": 2, "mlp_internal_dim_multiplier": 2, "alibi_slopes": [0.3, 0.05]},
    "training": {"block_size": 64, "batch_size": 4, "max_iters": 160},
    "optimizer": {"type": "adamw", "learning_rate": 0.02, "lr_schedule": {"warmup_steps": 2}},
    "runtime.mesh": {"data": 1, "neuron": 1},
}
SIZES = {"test": [_CPU, _TEST], "cpu": [_CPU], "long": [_CPU, _LONG], "paper": ["paper"]}
_PLAIN = {"shifted_heads": 0, "memory_span": None}
LAYERS = {
    "paper": {"model": _PLAIN},
    "sparse": {"model": {**_PLAIN, "sparsity_penalty": 0.48}},
    "variant": {"model": {**_PLAIN, "shifted_heads": 1, "share_weights": False}},
}
LANGUAGES = ["en", "de", "fr", "cs"]


@dataclasses.dataclass(frozen=True)
class Lab:
    """Runs live in `out`, so that scripts share them, and a script that is stopped resumes."""

    size: str
    layer: str
    seed: int
    data: Path
    out: Path

    @classmethod
    def from_flags(cls, description: str | None) -> "Lab":
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("--size", choices=list(SIZES), default="cpu", help="test only shows that the script runs")
        parser.add_argument("--layer", choices=list(LAYERS), default="paper", help="see LAYERS in common.py")
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--data", type=Path, default="multi30k", help="has train.en.gz, val.en.gz, train.de.gz, …")
        parser.add_argument("--out", type=Path, help="for runs and results; runs/SIZE-LAYER-SEED by default")
        flags = parser.parse_args()
        out = flags.out or Path("runs", f"{flags.size}-{flags.layer}-{flags.seed}")
        return cls(flags.size, flags.layer, flags.seed, flags.data, out)

    def sources(self) -> list[Any]:
        """The config but for its data."""
        return [*SIZES[self.size], LAYERS[self.layer], {"seed": self.seed}]

    def config(self, language: str, *changes: dict[str, Any]) -> Any:
        """For a model of English to and from `language`. The paper's own size reads one stream of bytes."""
        dataset = {
            "type": "parallel",
            "path": str(self.data / "train.{language}.gz"),
            "validation_files": [str(self.data / "val.{language}.gz")],
            "languages": ["en", language],
            "answers_only": self.size != "paper",
        }
        if self.size in ("cpu", "long"):  # one vocabulary for all languages, so that their models can be merged
            dataset["tokenizer.vocab_path"] = str(vocabulary := self.out.resolve() / "vocab.json")
            if not vocabulary.exists():
                everything = {"dataset": {**dataset, "languages": LANGUAGES}}
                bdh.LanguageTask(bdh.load_config(*self.sources(), everything))  # which learns and writes it
        return bdh.load_config(*self.sources(), {"dataset": dataset}, *changes)

    def translator(self, name: str = "base", language: str = "de", changes: dict[str, Any] | None = None) -> Any:
        return bdh.load(bdh.train(self.config(language, changes or {}), self.out / name).workdir)

    def sentences(self, split: str, language: str) -> list[str]:
        with gzip.open(self.data / f"{split}.{language}.gz", "rt", encoding="utf-8") as file:
            return [line.removesuffix("\n") for line in file]

    def target_loss(self, lm: Any, source: str, target: str, mismatched: bool = False) -> float:
        """Nats a byte of 300 held-out translations. `mismatched` gives each the source of another."""
        sources, targets = (self.sentences("val", language)[:300] for language in (source, target))
        if mismatched:
            sources = sources[1:] + sources[:1]
        nats = sum(score.losses.sum() for score in lm.score(targets, prompts(source, sources, target)))
        return round(float(nats) / len("".join(targets).encode()), 3)

    def publish(self, name: str, results: Any, figure: Any = None) -> None:
        text = json.dumps(results, indent=2)
        (self.out / f"{name}.json").write_text(text + "\n")
        if figure is not None:
            figure.savefig(self.out / f"{name}.png", dpi=100)
        print(text)


def prompts(source: str, sentences: Sequence[str], target: str) -> list[str]:
    """As the `parallel` data set writes them."""
    return [f"<F:{source}>{sentence}<T:{target}>" for sentence in sentences]
