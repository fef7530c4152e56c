"""The commands that prepare data and train nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.language.text.corpus import build_vocabulary
from bdh.language.tokenizers import Tokenizer
from bdh.runs import configs, origins
from bdh.runtime import process
from bdh.vision.config import VisionConfig
from bdh.vision.data import sources as image_sources
from bdh.vision.data.decoding import Framing
from bdh.vision.data.images import Images
from bdh.vision.teacher import Teacher, write_features


def write_vocabulary(sources: Sequence[Any]) -> tuple[Path, Tokenizer]:
    return build_vocabulary(cast(LanguageConfig, configs.compose(sources, "language")).dataset)


def write_teacher_features(sources: Sequence[Any]) -> list[Path]:
    config = cast(VisionConfig, configs.compose(sources, "vision"))
    options, centre = config.mode.teacher, config.centre
    if not options.features_dir:
        raise Error("features needs a config with mode.teacher.features_dir, such as --config=distill")
    patches = options.patches and config.mode.type != "saccade"
    devices, written = process.start(config.runtime), []
    with process.placed(config.runtime, devices):
        teacher, source = (
            Teacher(options, config.vision),
            image_sources.locate(origins.for_training(config)[0].dataset, config.canvas.size),
        )
        # The student's centre crop, at the teacher's resolution.
        framing = Framing(
            options.image_size, centre.channels, (centre.resize_short or 0) * options.image_size / centre.size
        )
        for split, listing in (("train", source.train), ("val", source.val)):
            images = Images(listing, framing, config.dataset)
            images.warn_of_skips(split)
            written += write_features(teacher, options, split, images, devices, patches)
    return written
