#!/usr/bin/env bash
# How the gaze learns on cluttered MNIST, from two rewards or by backpropagation: rewards.sh FOLDER NAME:SEED [flags]
# NAME is gdpo, grpo or backprop. Every run has 64 rollouts a step, of four glimpses.
set -euo pipefail
folder=$1 run=$2
shift 2
policy=(--config.training.batch_size=16 --config.mode.detach_policy_from_recon --config.mode.gaze_noise=0.07
  --config.mode.classify_reward_weight=1 --config.mode.gdpo.enabled --config.mode.gdpo.group_size=4
  --config.mode.gdpo.policy_weight=0.1)
case ${run%:*} in
  gdpo) flags=("${policy[@]}") ;;
  grpo) flags=("${policy[@]}" --config.mode.gdpo.decoupled=false --config.mode.gdpo.hard_gate.type=off) ;;
  backprop) flags=() ;;
esac
bdh vision --config=cluttered_mnist --config.mode.num_glimpses=4 --config.mode.glimpse_size=12 --config.mode.pixel_weight=0 \
  --config.training.max_iters=1000 --config.training.eval_frequency=0 "--config.seed=${run#*:}" \
  --workdir="$folder/${run/:/-}" "${flags[@]}" "$@"
