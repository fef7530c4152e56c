"""Faster ways through the stock block. They rely on its form, so a subclass or an edit goes without them."""
