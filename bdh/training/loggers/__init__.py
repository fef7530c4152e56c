"""The sinks that every run has."""
