"""Memory rules: how a token reads the tokens before it. `base.py` has the interface."""
