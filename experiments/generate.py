"""Streams text from a run: python experiments/generate.py --workdir=DIR --prompt="To be""""

import sys

from bdh.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
