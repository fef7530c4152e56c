"""Drawing where a saccade model looks."""

from pathlib import Path

from bdh.errors import Error
from bdh.runs import loading
from bdh.runtime.files import replacing
from bdh.training.checkpoints import Which
from bdh.training.loggers.files import encode
from bdh.training.run_folder import PathLike
from bdh.vision.saccade import drawing
from bdh.vision.saccade.trained import SaccadeModel

_MOST_DRAWN = 64  # glimpses


def draw_gaze(
    workdir: PathLike, photo: PathLike, output: PathLike | None, glimpses: int | None, step: Which, trust_code: bool
) -> Path:
    """A .png has a column for each glimpse, and a .gif a frame."""
    target = Path(output or f"{Path(photo).stem}-gaze.png").expanduser()
    if target.suffix.lower() not in (".png", ".gif"):
        raise Error(f"--output must end in .png, for a picture, or .gif, for an animation; not {target.name}")
    if (glimpses or 0) > _MOST_DRAWN:
        raise Error(f"at most {_MOST_DRAWN} glimpses are drawn; model.look takes more")
    model = loading.load(workdir, step, trust_code=trust_code)
    if not isinstance(model, SaccadeModel):
        raise Error(f"{workdir} is not a saccade run, so it has no gaze")
    pictures = [model._open(photo)]
    if target.suffix.lower() == ".gif":
        _, data = encode(model._animation(pictures, glimpses))
    else:
        _, data = encode(drawing.sheet(model._moments(pictures, glimpses)[0]))
    with replacing(target) as draft:
        draft.write_bytes(data)
    return target
