"""Trains a vision model: python experiments/train_vision.py --config=configs/vision/base.py"""

import sys

from bdh.cli import main

if __name__ == "__main__":
    sys.exit(main(["vision", *sys.argv[1:]]))
