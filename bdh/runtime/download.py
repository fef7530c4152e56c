"""Downloads, from a URL through pooch and from the Hugging Face hub through its client."""

import contextlib
import sys
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bdh.errors import Error, first_line

_RETRIES = 2


def download(url: str, target: Path, checksum: str | None = None) -> Path:
    """Fetches `url`, unless `target` exists, even as another file. `checksum` is "<algorithm>:<hex digest>"."""
    if target.is_file():
        return target
    import pooch

    source = pooch.Pooch(target.parent, "", {target.name: checksum}, {target.name: url}, retry_if_failed=_RETRIES)
    # `dataset.url` may be a file: URL, which pooch does not know.
    copy = (lambda url, draft, _: urllib.request.urlretrieve(url, draft)) if url.startswith("file:") else None
    try:
        source.fetch(target.name, downloader=copy, progressbar=sys.stderr.isatty() or "ipykernel" in sys.modules)
    except (OSError, ValueError) as error:
        raise Error(
            f"the download of {url} failed: {first_line(error)}; check the network, or put the file at {target}"
        ) from error
    return target


@contextlib.contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Reports any failure of the Hugging Face client, whose exceptions have no common base, as an `Error`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"the download of {what} from the Hugging Face hub failed: {first_line(error)}\n"
            "Check the name and the network; a private or gated repository needs `hf auth login`."
        ) from error


def hub_file(repo_id: str, filename: str, **options: Any) -> Path:
    """A file from the hub's cache. The client fetches, checks and retries."""
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(repo_id, filename, **options))


def model_file(name: str, filename: str) -> Path:
    """A file of a pretrained model, from the folder `name` or else the hub repository `name`."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise Error(f"{folder} has no {filename}")
        return folder / filename
    if folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise Error(f"{name} is neither a folder nor a Hugging Face name such as owner/model")
    with hub_errors(f"{name}/{filename}"):
        return hub_file(name, filename)
