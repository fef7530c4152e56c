#!/usr/bin/env bash
# Cluttered MNIST at 800 steps beside its baselines, each scored on the test digits: digits.sh FOLDER [flags]
set -euo pipefail
folder=$1
shift
train() {
  bdh vision --config=cluttered_mnist --config.dataset.validate_on=test --config.training.max_iters=800 \
    --config.training.eval_frequency=0 --workdir="$folder/$1" "${@:2}"
}
train learned "$@"
train fixed --config.mode.gaze=fixed "$@"
train random --config.mode.gaze=random "$@"
train wiped --config.mode.wipe_memory "$@"
# 40 × 40 pixels, a little more than the glimpses' 1,536 samples, for a classifier of the same width.
train downsample --config=classify --config.mode.label_smoothing=0 --config.vision.image_size=40 \
  --config.vision.patch_size=8 "$@"
train large --config.dataset.side=100 --config.dataset.clutter=8 "$@"
bdh compare "$folder"
