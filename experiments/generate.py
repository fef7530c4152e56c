"""Streams text from a run: python experiments/generate.py --workdir=DIR --prompt=TEXT --max_tokens=N"""

import sys

from bdh.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
