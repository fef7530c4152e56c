"""`shapes`: one brightly coloured shape, at a random place on a dull, textured ground."""

import colorsys

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("disc", "ring", "square", "triangle", "plus", "saltire")

_OVERSAMPLING = 4


def draw(seed: tuple[int, int], label: int, size: int, object_size: float, clutter: int) -> Image.Image:
    rng, side = np.random.default_rng(seed), size * _OVERSAMPLING
    ground = rng.uniform(70, 130) + rng.normal(0, 16, (6, 6, 1)) + rng.normal(0, 6, (6, 6, 3))
    image = Image.fromarray(ground.clip(0, 255).astype(np.uint8)).resize((side, side), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)
    radius = object_size * side / 2
    for x, y, turn, shade in rng.random((clutter, 4)).tolist():
        dx, dy = radius * np.cos(np.pi * turn), radius * np.sin(np.pi * turn)
        ends = (x * side - dx, y * side - dy, x * side + dx, y * side + dy)
        pen.line(ends, (int(30 + 170 * shade),) * 3, max(1, round(radius / 2)))

    radius *= rng.uniform(0.8, 1.0)
    x, y = rng.uniform(radius, side - radius, 2).tolist()
    colour = tuple(int(255 * part) for part in colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.7, 1), 1))
    stroke = max(1, round(radius / 2))

    def points(*corners: tuple[float, float]) -> list[tuple[float, float]]:
        return [(x + radius * across, y + radius * down) for across, down in corners]

    match CLASSES[label]:
        case "disc":
            pen.ellipse(points((-0.9, -0.9), (0.9, 0.9)), colour)
        case "ring":
            pen.ellipse(points((-1, -1), (1, 1)), None, colour, round(0.9 * stroke) or 1)
        case "square":
            pen.rectangle(points((-0.8, -0.8), (0.8, 0.8)), colour)
        case "triangle":
            pen.polygon(points((0, -1), (1, 0.9), (-1, 0.9)), colour)
        case "plus":
            pen.line(points((-1, 0), (1, 0)), colour, stroke)
            pen.line(points((0, -1), (0, 1)), colour, stroke)
        case "saltire":
            pen.line(points((-0.8, -0.8), (0.8, 0.8)), colour, stroke)
            pen.line(points((-0.8, 0.8), (0.8, -0.8)), colour, stroke)
    return image.reduce(_OVERSAMPLING)
