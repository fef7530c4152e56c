"""How the built-in memory rules forget: the values of `model.decay`. `base.py` has the interface."""
