"""One self-contained page about a language run."""

import logging
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from bdh.analysis import page, plots, synapses, walk
from bdh.analysis.graph import check_has_graph, neuron_graph
from bdh.analysis.reading import read
from bdh.analysis.selectivity import selective_neurons
from bdh.errors import Error
from bdh.language.model import BDH
from bdh.language.trained import LanguageModel
from bdh.layer import stock
from bdh.training.events import Record
from bdh.training.loggers.plots import plot_curves

logger = logging.getLogger(__name__)

_COLOURED = 4000  # tokens
_TRACED = 120  # characters


def _surprise(tokens: Sequence[str], nats: np.ndarray) -> page.Html:
    shown = f" The first {_COLOURED:,} are shown." if len(tokens) > _COLOURED else ""
    explanation = f"Darker tokens were harder to predict. The mean is {np.nanmean(nats):.3f} nats over {len(tokens):,}."
    return page.section("Surprise", explanation + shown, page.coloured_text(tokens[:_COLOURED], nats[:_COLOURED]))


def _inside(lm: LanguageModel, text: str) -> Iterator[page.Html]:
    logger.info("Reading %d characters", len(text))
    reading = read(lm, text)
    yield page.section(
        "Sparsity",
        f"On this text {reading.x_density.mean():.1%} of x and {reading.y_density.mean():.1%} of y are non-zero.",
        page.picture(plots.plot_density(reading), "Density by layer and by position"),
    )
    yield _surprise(reading.tokens, reading.surprise)
    yield page.section(
        "Activity",
        "Darker tokens had a larger share of non-zero y, over all layers.",
        page.coloured_text(reading.tokens[:_COLOURED], reading.y_density.mean((0, 2))[:_COLOURED]),
    )
    yield page.section(
        "Selective neurons",
        "The first half of the text chose the neurons whose y best tells that a certain string has just been read. "
        "The figures are from the second half, and so are the examples: each neuron's highest peaks, wherever they are."
        if (selective := selective_neurons(lm, text))
        else "The text is too short to choose neurons on one half and measure them on the other.",
        page.contexts(selective),
    )
    yield from _unless_refused(check_has_graph, lm, "The neuron graph", _graph(lm))
    yield from _unless_refused(synapses.check_traceable, lm, "Synapses", _synapses(lm, text))


def _unless_refused(
    check: Callable[[LanguageModel], None], lm: LanguageModel, title: str, sections: Iterator[page.Html]
) -> Iterator[page.Html]:
    try:
        check(lm)
    except Error as error:
        yield page.section(title, f"Left out: {error}.")
    else:
        yield from sections


def _graph(lm: LanguageModel) -> Iterator[page.Html]:
    logger.info("Looking for communities among %d neurons", lm.model.config.n_head * lm.model.config.neurons)
    yield page.section(
        "The neuron graph",
        "From the first layer to the second: the largest entries of decoder · encoder, four a neuron, "
        "beside a random graph and a thresholded "
        "Gaussian product of the same rank, each with as many edges.",
        page.picture(plots.plot_graph(neuron_graph(lm)), "Degrees and modularity"),
    )


def _synapses(lm: LanguageModel, text: str) -> Iterator[page.Html]:
    opening = text[:_TRACED]
    if strongest := synapses.strongest_synapses(lm, opening):
        traces, tokens = synapses.synapse_traces(lm, opening, strongest), lm.tokenizer.encode(opening)
        yield page.section(
            "Synapses",
            "The entries of σ that rise highest as the text begins. Each joins one layer's y to the next layer's x.",
            page.picture(plots.plot_synapses(strongest, traces, walk.spellings(lm, tokens)), "Synapse traces"),
        )


def render(lm: LanguageModel, name: str, history: Sequence[Record], text: str, origin: str) -> str:
    """`origin` says where the text is from."""
    config, sections = lm.model.config, []
    if history:
        curves = page.picture(plot_curves(history), "Training curves")
        sections.append(page.section("Training", "From metrics.jsonl.", curves))
    if isinstance(lm.model, BDH):
        sections += _inside(lm, text)
        body = f"BDH with {config.n_embd * config.mlp_internal_dim_multiplier:,} neurons"
    else:
        tokens = walk.spellings(lm, lm.tokenizer.encode(text))
        sections.append(_surprise(tokens, np.append(np.nan, lm.score(text).losses)))
        body = "A transformer, which has no neurons or synapses to show"
    size = sum(leaf.size for leaf in jax.tree.leaves(lm.variables["params"]))
    parts = stock.departures(config) + [config.stated("type")] * (
        isinstance(lm.model, BDH) and type(lm.model) is not BDH
    )
    parts = parts if config.own_memory else [config.rotary_embedding, *parts]
    summary = (
        f"{body}: {config.n_layer} layers, {config.n_head} heads, width {config.n_embd}, {', '.join(parts)}, "
        f"{size:,} parameters, at step {lm.step:,}. The text is {origin}."
    )
    return page.document(name, summary, sections)
