"""What a run was trained with: the code's version and commit, the packages and the devices."""

import datetime
import functools
import importlib.metadata
import json
import platform
import shutil
import subprocess
from pathlib import Path

from bdh.json_types import Json


def version() -> str:
    return importlib.metadata.version("bdh")


def _git(folder: Path, *arguments: str) -> str:
    """Its output, or nothing outside a repository."""
    if shutil.which("git") is None:
        return ""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return "" if done.returncode else done.stdout.strip()


def _checkout(folder: Path) -> dict[str, Json] | None:
    commit = _git(folder, "rev-parse", "HEAD")
    return {"commit": commit, "modified": bool(_git(folder, "status", "--porcelain", "-uno"))} if commit else None


def _own_commit() -> dict[str, Json] | None:
    """Of the checkout that bdh runs from, or that pip installed it from."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        return _checkout(root)
    origin = json.loads(importlib.metadata.distribution("bdh").read_text("direct_url.json") or "{}")
    return {"commit": origin["vcs_info"]["commit_id"], "modified": False} if "vcs_info" in origin else None


@functools.cache
def _installed() -> dict[str, Json]:
    """As when it was first asked, since a process keeps running the code that it has imported."""
    packages = {str(each.name): each.version for each in importlib.metadata.distributions()}
    return {
        "bdh": version(),
        "bdh_git": _own_commit(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": dict(sorted(packages.items())),
    }


def describe(step: int, device: str, parameters: int) -> dict[str, Json]:
    """A line of starts.jsonl."""
    return {
        "step": step,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "device": device,
        "parameters": parameters,
        "working_directory_git": _checkout(Path.cwd()),
        **_installed(),
    }
