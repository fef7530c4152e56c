"""How well runs translate: BLEU of greedy translations, and the loss after the right source and after a wrong one.

    python experiments/translate.py RUN… --source=multi30k/val.de.gz --target=multi30k/val.en.gz

It needs the `bleu` extra. Each run's translations go into its folder, as translations.txt.
"""

import argparse
import gzip
import json
from pathlib import Path

import sacrebleu

import bdh

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("runs", nargs="+", type=Path)
parser.add_argument("--source", type=Path, default="multi30k/val.de.gz", help="named as NAME.LANGUAGE.gz")
parser.add_argument("--target", type=Path, default="multi30k/val.en.gz")
parser.add_argument("--max_tokens", type=int, default=80, help="of a translation")
parser.add_argument("--trust_code", action="store_true", help="for runs with a block of your own")
flags = parser.parse_args()

files = (flags.source, flags.target)
sources, targets = (gzip.decompress(file.read_bytes()).decode("utf-8-sig").splitlines() for file in files)
source_language, target_language = (file.stem.rpartition(".")[2] for file in files)
prompts = [f"<F:{source_language}>{source}<T:{target_language}>" for source in sources]
answers = [target + "\n" for target in targets]

for run in flags.runs:
    lm, results = bdh.load(run, trust_code=flags.trust_code), {"run": str(run)}
    for name, contexts in {"right source": prompts, "wrong source": prompts[1:] + prompts[:1]}.items():
        nats = sum(float(score.losses.sum()) for score in lm.score(answers, contexts))
        results[f"nats a byte, {name}"] = round(nats / len("".join(answers).encode()), 3)
    texts = lm.generate(prompts, flags.max_tokens, temperature=0, stop=["\n"])
    translations = [text.removeprefix(prompt) for prompt, text in zip(prompts, texts, strict=True)]
    (run / "translations.txt").write_text("\n".join(translations) + "\n", encoding="utf-8")
    bleu = sacrebleu.BLEU()
    results["BLEU"] = round(bleu.corpus_score(translations, [targets]).score, 1)
    print(json.dumps({**results, "signature": str(bleu.get_signature())}))
