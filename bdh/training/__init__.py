"""The one training loop and what it stands on. It knows tasks, and no model."""
