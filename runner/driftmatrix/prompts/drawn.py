"""The bundled set `images`: pictures that are drawn to provoke the known faults of vision models' ports."""

import random
from functools import cache
from typing import TYPE_CHECKING

from driftmatrix.picture import Picture
from driftmatrix.prompts.prompt import Prompt

if TYPE_CHECKING:
    from PIL.Image import Image

_QUESTION = "Describe the shapes, their colours and where they are."
_ORIENTATION, _TURNED = 0x0112, 6
_COLOURS = ("#d62718", "#1f57d4", "#1d9a3f", "#f2b705", "#7b2fbe", "#101010")


@cache
def prompts() -> tuple[Prompt, ...]:
    """448 pixels is a multiple of every usual patch, and both 448 and 512 are usual sizes of a tile."""
    from PIL import Image

    exif = Image.Exif()
    exif[_ORIENTATION] = _TURNED
    # Programs drop an alpha channel or put the picture on white. With white under it, the two agree.
    clear = _scene(300, 220, 5).convert("RGBA")
    clear.putalpha(clear.convert("L").point(lambda value: 0 if value == 255 else 255))
    single = {
        "fine-detail": _detail(700, 530),
        "same-text-first": _scene(320, 240, 1),
        "same-text-second": _scene(320, 240, 2),
        "odd-size": _scene(333, 197, 3),
        "wide": _scene(1000, 40, 4),
        "tall": _scene(45, 900, 6),
        "under-an-edge": _scene(447, 511, 7),
        "at-an-edge": _scene(448, 512, 8),
        "over-an-edge": _scene(449, 513, 9),
        "grey": _scene(260, 300, 10).convert("L"),
        "alpha": clear,
    }
    shown = {name: [Picture.drawn(name, image)] for name, image in single.items()}
    shown["exif-rotation"] = [Picture.drawn("exif-rotation", _scene(400, 240, 11), "JPEG", quality=95, exif=exif)]
    shown["two-pictures"] = [Picture.drawn(f"two-pictures-{seed - 11}", _scene(280, 200, seed)) for seed in (12, 13)]

    def asking(name: str, pictures: list[Picture]) -> Prompt:
        question = _QUESTION if name.startswith("same-text") else f"This is {name.replace('-', ' ')}. {_QUESTION}"
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        return Prompt(name, messages=({"role": "user", "content": content},), pictures=tuple(pictures))

    control = Prompt(
        "no-picture", messages=({"role": "user", "content": "Describe a red circle beside a blue square."},)
    )
    return (*(asking(*pair) for pair in shown.items()), control)


def _scene(width: int, height: int, seed: int) -> "Image":
    """Shapes on white. It is not symmetric, and has something at each edge, so that a flip or a crop shows."""
    from PIL import Image, ImageDraw

    image, chance = Image.new("RGB", (width, height), "white"), random.Random(seed)
    pen, size = ImageDraw.Draw(image), min(width, height) // 4
    for x, y in ((0, 0), (1, 0.3), (0.2, 1), (1, 1), *((chance.random(), chance.random()) for _ in range(5))):
        left, top = int(x * (width - size)), int(y * (height - size))
        chance.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), chance.choice(_COLOURS))
    for x in range(0, width // 3, 3):
        pen.line((x, height // 2, x + size, height // 2 + size), "#101010")
    return image


def _detail(width: int, height: int) -> "Image":
    """Thin lines and small print, which each resizing filter renders in its own way."""
    from PIL import ImageDraw

    pen = ImageDraw.Draw(image := _scene(width, height, 0))
    for radius in range(3, height // 2, 3):
        pen.ellipse(
            (width - 270 - radius, 265 - radius, width - 270 + radius, 265 + radius), outline=_COLOURS[radius % 5]
        )
    for row in range(14):
        pen.text((8, 140 + 11 * row), f"{row * 7919:06d} small print", "#101010")
    return image
