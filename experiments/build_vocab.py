"""Writes a dataset's vocabulary: python experiments/build_vocab.py --config=configs/base.py"""

import sys

from bdh.cli import main

if __name__ == "__main__":
    sys.exit(main(["build-vocab", *sys.argv[1:]]))
