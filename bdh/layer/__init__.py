"""The layer that all models share. `block.py` is its definition; start there.

Shapes: B rows, T tokens, d width, H heads, N neurons a head, n = H·N, L rounds, V the vocabulary, and
K the width of a key (N, or 2N under PoPE).
"""
