"""Vision models: the recurrent encoder, images, objectives, and foveated saccades."""
