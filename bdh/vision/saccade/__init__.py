"""Foveated glimpses, and a model that learns where to take them."""
