"""The objectives, each a task on the one loop."""
