#!/usr/bin/env bash
# What the rounds add under LeJEPA, with each stem, without local heads and with them: rounds.sh FOLDER [flags]
# Read linear_probe_by_steps in the output, where 0 is the stem alone.
set -euo pipefail
folder=$1
shift
for stem in linear conv; do
  for heads in 0 4; do
    run=$folder/$stem-$heads
    bdh vision --config=cifar10_lejepa --config.vision.patch_size=8 --config.vision.patch_embed_mode=$stem \
      --config.vision.local_heads=$heads --config.training.max_iters=700 --workdir="$run" "$@"
    bdh evaluate --workdir="$run" --baselines --config.dataset.max_records=10000
  done
done
