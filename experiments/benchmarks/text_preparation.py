"""Times the tokenization of a generated corpus: python experiments/benchmarks/text_preparation.py [MEGABYTES]"""

import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from bdh.config import build
from bdh.language.text.config import DatasetConfig
from bdh.language.text.corpus import prepare


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main(megabytes: int) -> None:
    words = ["dragon ", "hatchling ", "egg, ", "café ", "the ", "of ", "wing.\n", "naïve ", "fire ", "“smoke” "]
    block = "".join(random.Random(0).choices(words, k=200_000)).encode()
    at_start = peak_megabytes()
    with tempfile.TemporaryDirectory() as folder:
        for size in (megabytes // 10, megabytes):
            path = Path(folder, f"{size}.txt")
            with path.open("wb") as file:
                file.writelines([block] * round(size * 1e6 / len(block)))
            for tokenizer in ("byte", "char"):
                options = {"type": "files", "path": path, "cache_dir": folder, "tokenizer": {"type": tokenizer}}
                seconds = []
                for _ in range(2):
                    began = time.perf_counter()
                    prepare(build(DatasetConfig, options))
                    seconds.append(time.perf_counter() - began)
                print(
                    f"{size} MB, {tokenizer}: {seconds[0]:.1f} s ({path.stat().st_size / 1e6 / seconds[0]:.0f} MB/s), "
                    f"again {seconds[1]:.3f} s, {peak_megabytes() - at_start:.0f} MB beyond start-up"
                )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
