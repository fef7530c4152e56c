"""What a model gains from its context: the loss of the same tokens after more and more of the text before them.

    python experiments/context.py RUN TEXT_FILE --lengths 64 256

The tokens are the last 32 of windows that end at evenly spread places. Each window starts from an empty state.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import optax

import bdh

SCORED = 32

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run")
parser.add_argument("text_file", type=Path)
parser.add_argument("--lengths", type=int, nargs="+", default=[64, 256], help="of the windows")
parser.add_argument("--windows", type=int, default=512, help="of each length")
flags = parser.parse_args()

lm = bdh.load(flags.run)
ids = lm.tokenizer.encode(flags.text_file.read_text(encoding="utf-8-sig"))
if min(flags.lengths) < SCORED or max(flags.lengths) >= len(ids):
    parser.error(f"--lengths must be at least {SCORED}, and below the text's {len(ids)} tokens")


@jax.jit
def loss(variables, window):
    logits, _ = lm.model.apply(variables, window[None, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits[0, -SCORED:], window[-SCORED:]).mean()


ends = np.linspace(max(flags.lengths) + 1, len(ids), flags.windows).astype(int)
losses = {length: [loss(lm.variables, ids[end - length - 1 : end]) for end in ends] for length in flags.lengths}
print(json.dumps({length: round(float(np.mean(each)), 4) for length, each in losses.items()}))
