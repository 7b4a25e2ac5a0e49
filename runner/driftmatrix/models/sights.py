"""Prepares prompts' pictures for a model, and remembers the last few, with what its vision towers made of them."""

from functools import lru_cache

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin

from driftmatrix.models.processor import Processor
from driftmatrix.models.sight import Sight
from driftmatrix.picture import Picture

_KEPT = 24
_HALVED_BOTH_WAYS = 2
"""Pillow's number for 4:2:0."""
_MOVED = 0.25
"""The share of a picture's values that another decoder moves up by one level of 255, and also down."""


class Sights:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self.of = lru_cache(_KEPT)(self._of)
        self.decoded_otherwise = lru_cache(2)(self._decoded_otherwise)

    def _of(self, ids: tuple[int, ...], pictures: tuple[Picture, ...]) -> Sight:
        inputs = self._processor.prepare([picture.rgb() for picture in pictures])[0]
        assert self._processor.placeholder is not None
        return Sight(ids, self._processor.placeholder, inputs, pictures)

    def _decoded_otherwise(self, sight: Sight) -> Sight:
        """As another JPEG decoder, or another library with the same filter, may give it."""
        chance, images = np.random.default_rng(0), []
        for array in (np.asarray(_with_plain_chroma(picture), dtype=np.int16) for picture in sight.pictures):
            moved = chance.choice(np.array([-1, 0, 1], dtype=np.int8), array.shape, p=[_MOVED, 1 - 2 * _MOVED, _MOVED])
            images.append(Image.fromarray((array + moved).clip(0, 255).astype(np.uint8)))
        return sight.of(self._processor.prepare(images)[0], "decoded otherwise")


def _with_plain_chroma(picture: Picture) -> Image.Image:
    """Most JPEGs store colour at half the size. Pillow interpolates it, and other decoders repeat each value."""
    whole, half = picture.stored(), picture.stored()
    if whole.mode != "RGB" or JpegImagePlugin.get_sampling(whole) != _HALVED_BOTH_WAYS or min(whole.size) < 4:
        return picture.rgb()
    whole.draft("YCbCr", whole.size)
    half.draft("YCbCr", (whole.width // 2, whole.height // 2))
    doubled = half.resize((2 * half.width, 2 * half.height), Image.Resampling.NEAREST).crop((0, 0, *whole.size))
    image = Image.merge("YCbCr", (whole.split()[0], *doubled.split()[1:])).convert("RGB")
    image.info = whole.info  # which has the EXIF tag
    return ImageOps.exif_transpose(image)
