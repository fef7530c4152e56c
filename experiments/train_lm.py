"""Trains a language model: python experiments/train_lm.py --config=configs/base.py"""

import sys

from bdh.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
