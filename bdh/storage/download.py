"""Downloads: atomic, with progress, and verified where a checksum is known."""

import contextlib
import hashlib
import http.client
import logging
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rich.console
import rich.progress

from bdh.errors import Error, first_line
from bdh.storage.files import staged

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30


def download(url: str, target: Path, checksum: str | None = None) -> Path:
    """Fetches `url` unless `target` exists. `checksum` is "<algorithm>:<hex digest>"."""
    if target.is_file():
        return target
    algorithm, _, expected = (checksum or "sha256:").partition(":")
    found = hashlib.new(algorithm)
    with staged(target) as draft, draft.open("wb") as file:
        for block in _blocks(url, target):
            file.write(block)
            found.update(block)
        if expected and found.hexdigest() != expected:
            raise Error(f"the download of {url} has the wrong checksum; fetch it yourself and put it at {target}")
    return target


def _blocks(url: str, target: Path) -> Iterator[bytes]:
    console = rich.console.Console(stderr=True)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            size, received = int(response.headers.get("Content-Length") or 0), 0
            logger.info("Downloading %s (%.1f MB)", url, size / 1e6)
            columns = (*rich.progress.Progress.get_default_columns(), rich.progress.DownloadColumn())
            silent = not (console.is_terminal or console.is_jupyter)
            with rich.progress.Progress(*columns, console=console, transient=True, disable=silent) as progress:
                bar = progress.add_task(target.name, total=size or None)
                while block := response.read(1 << 18):
                    received += len(block)
                    progress.update(bar, completed=received)
                    yield block
            if received < size:
                raise OSError(f"the connection closed after {received} of {size} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Error(
            f"the download of {url} failed: {first_line(error)}; check the network, or put the file at {target}"
        ) from error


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
