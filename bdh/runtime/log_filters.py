"""When a checkpoint cannot be read or written, Orbax raises that to us, and each of its tasks reports it again.

Those reports come at any later time, from threads and from the garbage collector, so these filters stay for good.
"""

import functools
import logging
import os
import re
import sys

_FROM_TENSORSTORE = re.compile("tensorstore|OCDBT|zarr")


def _is_news(record: logging.LogRecord) -> bool:
    if record.name == "absl":
        return not (record.levelno == logging.ERROR and f"{os.sep}orbax{os.sep}" in record.pathname)
    return not (record.exc_info and _FROM_TENSORSTORE.search(str(record.exc_info[1])))


@functools.cache
def install() -> None:
    """Also for the other arrays' reads, which after a failure end on an event loop that Orbax has closed."""
    for name in ("asyncio", "absl"):
        logging.getLogger(name).addFilter(_is_news)
    before = sys.unraisablehook

    def hook(report: "sys.UnraisableHookArgs") -> None:
        if report.object is not None or str(report.exc_value) != "Event loop is closed":
            before(report)

    sys.unraisablehook = hook
