#!/usr/bin/env bash
# CIFAR-10 from a tenth of its labels: few_labels.sh FOLDER [flags], with --config.training.init_from=RUN or without.
# Validation is on 5,000 of the test images.
set -euo pipefail
bdh vision --config=cifar10 --config.dataset.max_records=5000 --config.training.epochs=5 --config.training.batch_size=64 \
  --workdir="$@"
