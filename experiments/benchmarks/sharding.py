"""Memory and traffic of the paper's 800M model on 8 devices, read from the compiled step. Nothing is allocated or run.

JAX_NUM_CPU_DEVICES=8 python experiments/benchmarks/sharding.py
"""

import collections
import math
import re
from typing import Any

import jax
import numpy as np

import bdh
from bdh.config import build
from bdh.language.config import LanguageConfig
from bdh.language.task import NextTokenTask
from bdh.language.text.corpus import Corpus
from bdh.language.text.windows import TextWindows
from bdh.language.tokenizers import ByteTokenizer
from bdh.training.trainer import Trainer

_COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")
# A sum along a mesh axis of one device sends nothing. XLA lists the groups, or in later versions names the axis.
_ALONE = re.compile(r"replica_groups=(\{\{\d+\}|mesh\[[^\]]*('\w+')=1\b[^\]]*\] \{\2\})")


def compiled_step(*sources: Any) -> Any:
    config = build(LanguageConfig, bdh.load_config(*sources).to_dict())
    text = np.zeros(config.training.batch_size * config.training.block_size + 1, int)
    corpus = Corpus(text, text, np.zeros(1, int), ByteTokenizer(), ())
    task = NextTokenTask(config, TextWindows(corpus, config.training.block_size, config.training.carry_state))
    program = Trainer(task, config, jax.devices())
    with jax.set_mesh(program.mesh):
        return program.step.lower(*program.abstract_arguments()).compile()


def traffic(compiled: Any) -> collections.Counter[str]:
    """Bytes that a device puts through each kind of collective in a step, counting every turn of every loop."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) .*?\{$(.*?)^\}", compiled.as_text(), re.MULTILINE | re.DOTALL))
    total: collections.Counter[str] = collections.Counter()

    def visit(name: str, times: int) -> None:
        for line in bodies[name].splitlines():
            if (found := _COLLECTIVE.search(line)) and not _ALONE.search(line):
                for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", found[1]):
                    total[found[2]] += times * int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callee in re.findall(r"(?:body|calls|to_apply)=(%[\w.-]+)", line):
                visit(callee, times * int(turns[1] if turns else 1))

    visit("ENTRY", 1)
    return total


if __name__ == "__main__":
    for rows, carry in ((1, True), (16, False)):
        changes = {"training": {"batch_size": rows, "carry_state": carry}, "runtime.mesh": {"data": 1, "neuron": 8}}
        step = compiled_step("paper", {"model.mlp_internal_dim_multiplier": 4096}, changes)
        memory = step.memory_analysis()
        print(
            f"batch {rows}, carry_state {carry}: {memory.argument_size_in_bytes / 1e9:.2f} GB of state, "
            f"{memory.temp_size_in_bytes / 1e9:.2f} GB of work space,",
            ", ".join(f"{size / 1e6:.0f} MB of {kind}" for kind, size in traffic(step).items()),
        )
