"""Where the parts meet: composes the schemas, picks the task, and opens runs."""

from bdh import logs  # noqa: F401  (it gives the "bdh" logger its handler)
