"""The mathematics that the language and vision models share.

Shapes: B rows, T tokens, d width, H heads, N neurons a head, L layers, and K the width of a
key (N, or 2N under PoPE). `plain.py` is the definition; start there.
"""
