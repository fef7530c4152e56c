"""A board's beliefs, round by round, as an animation."""

import functools
import math

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from bdh.reasoning import maze
from bdh.reasoning.rules import Board, Rules

_CELL, _MARGIN, _CAPTION = 36, 8, 26  # pixels
_MOST_FRAMES, _HELD = 120, 8  # the last is shown so many times
_SURE = 0.9
_INK, _BLUE, _PAPER = np.array([30, 30, 30]), np.array([20, 90, 200]), np.array([255, 255, 255])

_font = functools.cache(ImageFont.load_default)


def _tint(share: float) -> tuple[int, ...]:
    return tuple((_PAPER + share * (_BLUE - _PAPER)).astype(int).tolist())


def _sudoku(puzzle: Board, beliefs: Float[np.ndarray, "81 9"]) -> Image.Image:
    """Clues are black. A cell that the model is sure of has one blue digit, and another all nine, as dark as likely."""
    image = Image.new("RGB", (9 * _CELL + 1, 9 * _CELL + 1), "white")
    draw = ImageDraw.Draw(image)
    for cell, (clue, own) in enumerate(zip(puzzle, beliefs, strict=True)):
        corner = _CELL * np.array(divmod(cell, 9)[::-1])
        if clue or own.max() > _SURE:
            colour = tuple(_INK.tolist()) if clue else _tint(1)
            draw.text((corner + _CELL / 2).tolist(), str(clue or own.argmax() + 1), colour, _font(24), "mm")
            continue
        for digit in np.flatnonzero(own > 0.02):
            place = corner + _CELL * (0.22 + 0.28 * np.array(divmod(digit, 3)[::-1]))
            draw.text(place.tolist(), str(digit + 1), _tint(own[digit] ** 0.5), _font(11), "mm")
    for line in sorted(range(10), key=lambda line: line % 3 == 0):
        shade, at, end = "silver" if line % 3 else "black", line * _CELL, 9 * _CELL
        draw.line((at, 0, at, end), shade)
        draw.line((0, at, end, at), shade)
    return image


def _maze(puzzle: Board, beliefs: Float[np.ndarray, "cells 2"]) -> Image.Image:
    """S is green and G red. An open cell is as blue as it is likely to be on the way."""
    side, colours = math.isqrt(len(puzzle)), _PAPER + beliefs[:, 1:] * (_BLUE - _PAPER)
    for kind, colour in {maze.WALL: _INK, maze.START: (30, 190, 80), maze.GOAL: (230, 50, 40)}.items():
        colours[puzzle == kind] = colour
    size = side * max(1, 9 * _CELL // side)
    return Image.fromarray(colours.reshape(side, side, 3).astype(np.uint8)).resize(
        (size, size), Image.Resampling.NEAREST
    )


def animation(
    rules: Rules, puzzle: Board, beliefs: Float[np.ndarray, "rounds cells choices"]
) -> Float[np.ndarray, "frames H W 3"]:
    """It ends when the beliefs have come to rest."""
    moving = np.flatnonzero(np.abs(beliefs - beliefs[-1]).max((1, 2)) > 1 - _SURE)
    last, frames = min(moving.max(initial=0) + 2, len(beliefs) - 1), []
    for round in np.unique(np.linspace(0, last, _MOST_FRAMES).astype(int)):
        board = (_maze if isinstance(rules, maze.Maze) else _sudoku)(puzzle, beliefs[round])
        frame = Image.new("RGB", (board.width + 2 * _MARGIN, board.height + _MARGIN + _CAPTION), "white")
        frame.paste(board, (_MARGIN, _MARGIN))
        ImageDraw.Draw(frame).text(
            (_MARGIN, frame.height - _CAPTION / 2), f"round {round + 1}", "black", _font(15), "lm"
        )
        frames.append(np.asarray(frame, np.float32) / 255)
    return np.stack(frames + frames[-1:] * _HELD)
