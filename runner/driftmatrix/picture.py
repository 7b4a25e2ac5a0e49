"""A picture in a prompt: its file's bytes, checked when they are read, and decoded as transformers decodes them."""

import base64
import hashlib
import io
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from driftmatrix.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS, MOST_BYTES = 50_000_000, 64 * 2**20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_PREVIEW = 320
"""Pixels along the longer side of a preview."""


@dataclass(frozen=True)
class Picture:
    name: str = field(compare=False)
    data: bytes = field(compare=False, repr=False)
    digest: str

    @classmethod
    def of(cls, name: str, data: bytes) -> "Picture":
        """Raises InputError for a broken picture. One that is too large is refused before it is decoded."""
        picture = cls(name, data, hashlib.sha256(data).hexdigest()[:16])
        try:
            with warnings.catch_warnings(action="ignore"):
                stored = picture.stored()
            if stored.width * stored.height > MOST_PIXELS:
                raise OverflowError
            stored.load()
        except Exception as error:  # each decoder has errors of its own
            if isinstance(error, OverflowError) or "DecompressionBomb" in type(error).__name__:
                raise InputError(f"the picture {name} has over {MOST_PIXELS:,} pixels. Scale it down.") from None
            raise InputError(
                f"the picture {name} is broken, or is none of {', '.join(_FORMATS)}. Save it again."
            ) from None
        return picture

    @classmethod
    def drawn(cls, name: str, image: "Image", kind: str = "PNG", **options: Any) -> "Picture":
        image.save(file := io.BytesIO(), kind, **options)
        return cls.of(name, file.getvalue())

    def stored(self) -> "Image":
        """As the file has it: not turned, and with any alpha channel."""
        from PIL import Image

        return Image.open(io.BytesIO(self.data), formats=_FORMATS)

    def upright(self) -> "Image":
        """Turned as its EXIF tag says."""
        from PIL import ImageOps

        return ImageOps.exif_transpose(self.stored())

    def rgb(self) -> "Image":
        """What a model is shown. An alpha channel is dropped, as transformers' `load_image` drops it."""
        return self.upright().convert("RGB")

    @property
    def url(self) -> str:
        kind = str(self.stored().format).lower().replace("mpo", "jpeg")  # which is a JPEG with more frames
        return f"data:image/{kind};base64,{base64.b64encode(self.data).decode()}"

    def preview(self) -> "Picture":
        (small := self.rgb()).thumbnail((_PREVIEW, _PREVIEW))
        return Picture.drawn(self.name, small, "JPEG", quality=85)


def read_picture(source: object, folder: Path, number: int, anywhere: bool = False) -> Picture:
    """`source` is a data URL, or a path within `folder`. With `anywhere`, an absolute path may lie outside it.

    `number` names a picture that has no path.
    """
    if not isinstance(source, str) or not source:
        raise InputError(f"picture {number} must be a path or a data URL.")
    if source.startswith("data:"):
        head, _, encoded = source.partition(",")
        if len(encoded) > MOST_BYTES * 4 // 3:
            raise InputError(f"picture {number} has over {MOST_BYTES // 2**20} MiB. Scale it down.")
        try:
            return Picture.of(f"number {number}", base64.b64decode(encoded) if head.endswith(";base64") else b"")
        except ValueError as error:
            raise (
                error if isinstance(error, InputError) else InputError(f"picture {number} is not valid base64.")
            ) from None
    if re.match(r"(?!file:)[a-z][a-z0-9+.-]*://", source, re.IGNORECASE):
        raise InputError(f"picture {number} is a URL, and none is fetched. Give a file or a data URL.")
    given = Path(unquote(source.removeprefix("file://")) if source.startswith("file://") else source)
    try:
        path = (folder / given).resolve()
        if not (path.is_relative_to(folder.resolve()) or (anywhere and given.is_absolute())):
            raise InputError(f"the picture {source[:200]} lies outside {folder.resolve()}. Copy it there.")
        if not path.is_file():
            raise InputError(
                f"the picture {source[:200]} is no file. Check the path, which starts from {folder.resolve()}."
            )
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"the picture {source} has over {MOST_BYTES // 2**20} MiB. Scale it down.")
        return Picture.of(source, path.read_bytes())
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"the picture {source[:200]!r} cannot be read ({type(error).__name__}).") from None


def read_pictures(sources: object, folder: Path, anywhere: bool = False) -> tuple[Picture, ...]:
    """The field `images` of a log or a prompt."""
    listed = sources if isinstance(sources, list) else [sources] * (sources is not None)
    return tuple(read_picture(source, folder, number, anywhere) for number, source in enumerate(listed, 1))
