"""The other ways in which programs prepare a picture for a vision model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from driftmatrix.models.processor import Processor
from driftmatrix.picture import Picture
from driftmatrix.statement import Statement, state

Resize = Callable[[Image.Image, tuple[int, int]], Image.Image]

_FILTERS = {"bilinear": 2, "bicubic": 3, "Lanczos": 1, "nearest": 0, "box": 4}
_NORMS = {
    "ImageNet's": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "CLIP's": ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
    "0.5 for": ([0.5] * 3, [0.5] * 3),
    "0 and 1 for": ([0.0] * 3, [1.0] * 3),
}
_SIZES = (224, 336, 384, 448, 512)
_PILLOWS = Image.Image.resize


def _as_usual(pictures: Sequence[Picture]) -> list[Image.Image]:
    return [picture.rgb() for picture in pictures]


@dataclass(frozen=True, eq=False)
class Preparing:
    decode: Callable[[Sequence[Picture]], list[Image.Image]] = _as_usual
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that replace the processor's own."""
    resize: Resize | None = None

    def applied(self, processor: Processor, pictures: Sequence[Picture]) -> tuple[dict[str, Tensor], int]:
        images = self.decode(pictures)
        with _resizing(self.resize):
            return processor.prepare(images, **self.settings)


def preparings(
    pictures: Sequence[Picture], own: Mapping[str, Any], gross: bool
) -> Iterator[tuple[Statement, Preparing]]:
    """`own` has the processor's settings. Unless the error is `gross`, only other filters are given."""

    def each(kind: str, change: Callable[[Picture], Image.Image], **values: Any) -> tuple[Statement, Preparing]:
        return state("image", how=kind, **values), Preparing(lambda given: list(map(change, given)))

    usual = next((name for name, number in _FILTERS.items() if number == own.get("resample")), None)
    if gross and any(one.upright().tobytes() != one.stored().tobytes() for one in pictures):
        yield each("exif", lambda one: one.stored().convert("RGB"))
    if gross and any(one.stored().has_transparency_data for one in pictures):
        yield from (each("alpha", partial(_put_on, colour), colour=colour) for colour in ("white", "black"))
    if gross:
        yield each("bgr", lambda one: Image.merge("RGB", one.rgb().split()[::-1]))
    for name, number in _FILTERS.items():
        found = state("image.filter", name=name, own=usual, antialias=True)
        yield found, Preparing(resize=partial(_PILLOWS, resample=number))
    for name in ("bilinear", "bicubic"):
        yield state("image.filter", name=name, own=usual, antialias=False), Preparing(resize=partial(_aliased, name))
    if not gross:
        return
    for name, (mean, deviation) in _NORMS.items():
        found = state("image.norm", name=name, mean=own.get("image_mean"), deviation=own.get("image_std"))
        yield found, Preparing(settings={"do_normalize": True, "image_mean": mean, "image_std": deviation})
    yield state("image", how="unscaled"), Preparing(settings={"do_rescale": False})
    yield each("cropped", lambda one: _cropped(one.rgb()))
    if own.get("do_center_crop") and (crop := own.get("crop_size")):
        square = {"size": {"height": crop["height"], "width": crop["width"]}, "do_center_crop": False}
        yield state("image", how="squashed"), Preparing(settings=square)
    grey = tuple(int(255 * value) for value in own.get("image_mean") or [0.5] * 3)
    for name, colour in (("the mean colour", grey), ("black", "black"), ("white", "white")):
        yield each("padded", partial(_padded, colour), colour=name)
    for size in (size for size in _SIZES if any(max(one.stored().size) > size for one in pictures)):
        yield each("size", partial(_at_most, size), size=size)
    yield each("mirrored", lambda one: ImageOps.mirror(one.rgb()))
    yield each("transposed", lambda one: one.rgb().transpose(Image.Transpose.TRANSPOSE))


@contextmanager
def _resizing(resize: Resize | None) -> Iterator[None]:
    """Processors resize in many places and ways, but all through Pillow."""
    if resize:
        Image.Image.resize = lambda image, size, *_, **__: resize(image, size)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Image.Image.resize = _PILLOWS  # type: ignore[method-assign]


def _aliased(mode: str, image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """As OpenCV resizes, and torch without `antialias`."""
    values = torch.from_numpy(np.array(image)).float().permute(2, 0, 1)[None]
    resized = F.interpolate(values, (size[1], size[0]), mode=mode)[0].permute(1, 2, 0)
    return Image.fromarray(resized.round().clamp(0, 255).byte().numpy())


def _put_on(colour: str, picture: Picture) -> Image.Image:
    clear = picture.upright().convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", clear.size, colour), clear).convert("RGB")


def _cropped(image: Image.Image) -> Image.Image:
    side = min(image.size)
    left, top = ((length - side) // 2 for length in image.size)
    return image.crop((left, top, left + side, top + side))


def _padded(colour: Any, picture: Picture) -> Image.Image:
    side = max((image := picture.rgb()).size)
    (square := Image.new("RGB", (side, side), colour)).paste(
        image, ((side - image.width) // 2, (side - image.height) // 2)
    )
    return square


def _at_most(size: int, picture: Picture) -> Image.Image:
    return ImageOps.contain(image, (size, size)) if max((image := picture.rgb()).size) > size else image
