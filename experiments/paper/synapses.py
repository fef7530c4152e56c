"""Sections 6.2 and 6.3: a synapse for a concept.

It is sought on 50 English training sentences that have one of the concept's words and 50 that have none. It is
tested on as many held-out ones, and on their German translations, which the search never saw.
"""

import re

from common import Lab

import bdh

CONCEPTS = {
    "dog": "dogs?|puppy|puppies",
    "water": "water|beach|lake|ocean|pool|river|sea|waves?",
    "music": "music|musicians?|guitars?|band|sings|singing|singer|drums?|piano|violin|instruments?",
}


def groups(sentences: list[str], words: str) -> tuple[list[int], list[int]]:
    """Lines with the concept, and for each a line without it of about its length, since long ones peak higher."""
    found = [bool(re.search(rf"\b({words})\b", sentence, re.IGNORECASE)) for sentence in sentences]
    concept = [line for line, hit in enumerate(found) if hit][:50]
    others, contrast = {line for line, hit in enumerate(found) if not hit}, []
    for line in concept:
        contrast.append(min((abs(len(sentences[other]) - len(sentences[line])), other) for other in others)[1])
        others.remove(contrast[-1])
    return concept, contrast


def texts(split: str, language: str, words: str) -> list[list[str]]:
    sentences = lab.sentences(split, language)
    return [
        [f"<F:{language}>{sentences[line]}" for line in lines] for lines in groups(lab.sentences(split, "en"), words)
    ]


lab = Lab.from_flags(__doc__)
lm, results, synapses = lab.translator(), {}, []
for name, words in CONCEPTS.items():
    [synapse] = bdh.analysis.find_synapses(lm, *texts("train", "en", words), count=1)
    tests = {tag: bdh.analysis.compare_synapse(lm, synapse, *texts("val", tag, words)) for tag in ("en", "de")}
    results[name] = {"synapse": synapse._asdict(), **{tag: test._asdict() for tag, test in tests.items()}}
    synapses.append(synapse)

example = "<F:en>A man plays a guitar while two dogs run into the water near a red house."
traces = bdh.analysis.synapse_traces(lm, example, synapses)
figure = bdh.analysis.plot_synapses(synapses, traces, bdh.analysis.read(lm, example).tokens)
for axes, name in zip(figure.axes, CONCEPTS, strict=True):
    axes.set_title(name, loc="right", fontsize=9)
lab.publish("synapses", results, figure)
