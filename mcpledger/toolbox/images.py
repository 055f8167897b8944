"""Makes images that every model API accepts. One that is refused would fail each later request too."""

import io
import threading
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

_SIDE_PIXELS_MAX = 2_000  # Anthropic's limit once a conversation has more than 20 images.
_BYTES_MAX = 3_750_000  # 5 MB in base64.
_DECODED_PIXELS_MAX = 89_000_000  # Up to 356 MB of memory. Pillow takes more for an attack.
_PASSED_AS_THEY_ARE = ("PNG", "JPEG", "WEBP")  # Gemini takes no GIF, and OpenAI no animation.
_PNG = b"\x89PNG\r\n\x1a\n"
_DECODING = threading.Lock()  # So that parallel calls do not multiply that memory.


class ModelImage(NamedTuple):
    """An image as a model gets it."""

    data: bytes
    mime_type: str
    note: str = ""  # How it differs from the original, if the model should know.


@dataclass
class ImageBudget:
    """How many images a conversation may still take, and how many characters of base64."""

    count: int
    chars: int
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def spend(self, chars: int) -> bool:
        with self._lock:
            if self.count < 1 or self.chars < chars:
                return False
            self.count, self.chars = self.count - 1, self.chars - chars
            return True


def prepare(data: bytes) -> ModelImage | None:
    """The image, scaled or converted if need be. None if it is damaged, of another type, or too large."""
    try:
        with _DECODING:
            return _prepare(_without_damaged_metadata(data) if data.startswith(_PNG) else data)
    except Exception:  # Pillow's decoders raise many types on damaged data.
        return None


def _without_damaged_metadata(png: bytes) -> bytes:
    """Viewers skip an optional chunk whose checksum is wrong, but strict decoders refuse the whole image."""
    kept, start, kind = bytearray(_PNG), len(_PNG), b""
    while kind != b"IEND":
        end = start + 12 + int.from_bytes(png[start : start + 4])
        kind = png[start + 4 : start + 8]
        if end <= len(png) and zlib.crc32(png[start + 4 : end - 4]) == int.from_bytes(png[end - 4 : end]):
            kept += png[start:end]
        elif end > len(png) or not kind[:1].islower():
            raise ValueError("a required chunk is damaged")
        start = end
    return bytes(kept)


def _prepare(data: bytes) -> ModelImage | None:
    from PIL import Image, ImageOps  # Slow to import, and most hosts never see an image.

    with Image.open(io.BytesIO(data), formats=[*_PASSED_AS_THEY_ARE, "GIF", "BMP"]) as original:
        if original.width * original.height > _DECODED_PIXELS_MAX:
            return None
        original.load()
        kind, is_animated = str(original.format), getattr(original, "is_animated", False)
        fits = max(original.size) <= _SIDE_PIXELS_MAX and len(data) <= _BYTES_MAX
        if fits and kind in _PASSED_AS_THEY_ARE and not is_animated:
            return ModelImage(data, f"image/{kind.lower()}")
        ImageOps.exif_transpose(original, in_place=True)
        width, height = original.size
        image = original.convert("RGBA" if original.has_transparency_data else "RGB")
    image.thumbnail((_SIDE_PIXELS_MAX, _SIDE_PIXELS_MAX))
    notes = ["only the first frame is shown"] * is_animated
    if image.size != (width, height):
        notes.append(f"scaled from {width}x{height} to {image.width}x{image.height} pixels")
    if kind != "JPEG":  # Text in a screenshot stays sharper in a PNG.
        image.save(png := io.BytesIO(), "PNG")
        if png.tell() <= _BYTES_MAX // 4:
            return ModelImage(png.getvalue(), "image/png", "; ".join(notes))
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    opaque.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return ModelImage(jpeg.getvalue(), "image/jpeg", "; ".join(notes)) if jpeg.tell() <= _BYTES_MAX else None
