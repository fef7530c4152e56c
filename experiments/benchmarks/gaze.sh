#!/usr/bin/env bash
# The runs behind the table in docs/saccades.md: gaze.sh FOLDER [NAME:SEED ...]
set -euo pipefail
folder=${1:?name a folder for the runs}
shift
[ $# -gt 0 ] || set -- {gdpo,random,fixed}:{0,1} grpo:0 backprop:0

# A run without groups takes four times the images, so that every run has 64 rollouts a step.
alone=--config.training.batch_size=64
for run; do
  case ${run%:*} in
    gdpo) flags=() ;;
    grpo) flags=(--config.mode.gdpo.decoupled=false --config.mode.gdpo.hard_gate.type=off) ;;
    backprop) flags=($alone --config.mode.gdpo.enabled=false --config.mode.detach_policy_from_recon=false) ;;
    *) flags=($alone "--config.mode.gaze=${run%:*}") ;;
  esac
  bdh vision --config=saccade "--config.seed=${run#*:}" "--workdir=$folder/${run/:/-}" "${flags[@]}"
done
