"""Solving boards by running one round of the layer again and again."""
