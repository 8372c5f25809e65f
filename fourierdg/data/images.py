"""Decoding of image files to upright 8-bit RGB. The same bytes always give the same pixels."""

__lazy_modules__ = ["torch"]  # takes seconds to import, and only `read_image` needs it

import io
import threading
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
from numpy.typing import NDArray
from PIL import BmpImagePlugin, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from fourierdg.errors import InputError

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
RAW_SUFFIXES = {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw",
                ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}  # fmt: skip
# HEIC and camera raw files count as images, so that they raise an error instead of being skipped.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm",
                  ".pbm", ".avif", ".jp2", ".heic", ".heif", *RAW_SUFFIXES}  # fmt: skip
_RAW_MESSAGE = "a camera raw file or a preview of a larger image; export it as JPEG, PNG or TIFF"
_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
# `ImageOps.exif_transpose` also rewrites the EXIF data, which fails if that is malformed.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class TruncatedJpegError(InputError):
    """A JPEG file ends before its last row."""


class _LenientPngStream(PngImagePlugin.PngStream):
    """Skips oversized or malformed metadata: the chunks with a lower-case initial, except transparency."""

    def call(self, cid: bytes, pos: int, length: int) -> bytes:
        try:
            return super().call(cid, pos, length)
        except (ValueError, SyntaxError, IndexError, OSError):
            if cid[:1].isupper() or cid == b"tRNS" or self.fp is None:
                raise
            self.fp.seek(pos)
            return self.fp.read(length)

    def crc(self, cid: bytes, data: bytes) -> None:
        if cid[:1].isupper() or cid == b"tRNS":
            super().crc(cid, data)
        else:
            self.crc_skip(cid, data)


# Pillow needs none of JFIF, ICC/MPF and Photoshop's segments to decode, and raises an error if one is malformed.
_SKIPPED_JPEG_MARKERS = dict.fromkeys((0xFFE0, 0xFFE2, 0xFFED), ("APP", "Metadata", JpegImagePlugin.Skip))
_PILLOW_SETTINGS = [
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
    (Image, "MAX_IMAGE_PIXELS", MAX_PIXELS // 2),  # Pillow raises an error at twice this value
    (BmpImagePlugin, "USE_RAW_ALPHA", False),
    (GifImagePlugin, "LOADING_STRATEGY", GifImagePlugin.LoadingStrategy.RGB_AFTER_FIRST),
    (TiffImagePlugin, "READ_LIBTIFF", False),
    (JpegImagePlugin, "MARKER", JpegImagePlugin.MARKER | _SKIPPED_JPEG_MARKERS),
    (PngImagePlugin, "PngStream", _LenientPngStream),
]


class _PillowSettings:
    """Overrides Pillow's globals while any thread is inside. Other libraries, such as DomainBed, set them on import."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread_count = 0
        self.exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.thread_count += 1
            if self.thread_count == 1:
                self.exit_stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module="PIL")  # they concern metadata
                for module, name, value in _PILLOW_SETTINGS:
                    self.exit_stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.thread_count -= 1
            if self.thread_count == 0:
                self.exit_stack.close()


_pillow_settings = _PillowSettings()


def get_suffix(name: str) -> str:
    """A file name's suffix, in lower case."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def convert_to_uint8(values: NDArray[Any], white: int | None = None) -> NDArray[np.uint8]:
    """Scale 0..`white` to 0..255. By default `white` is inferred: 1, 255, or 65535 for integers above 12 bits."""
    low = values.min()
    high = values.max()
    if white is None and values.dtype.kind in "fb" and high <= 1:
        white = 1
    elif white is None and np.array_equal(values, values.round()) and not 255 < high < 4096:
        white = 255 if high <= 255 else 65535
    if white is None or not 0 <= low <= high <= white:
        raise ValueError(f"its values run from {low:g} to {high:g}, which is no known range, such as 0..1 or 0..255")
    return np.asarray((values / white * 255).round(), np.uint8)


def _convert_to_8_bit_gray(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    white = None
    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        white = 4095 if tags.get(Tag.BitsPerSample) == (12,) else 65535
    gray = convert_to_uint8(values, white)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # a TIFF in which zero is white
        gray = 255 - gray
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Unlike `convert("RGB")`, this applies EXIF orientation, scales 16 and 32 bits, and composites alpha on white."""
    image.load()
    transpose = None
    with suppress(Exception):  # like an image viewer, ignore malformed EXIF data
        transpose = _EXIF_TRANSPOSES.get(image.getexif().get(Tag.Orientation, 1))
    if image.mode[0] in "IF":
        image = _convert_to_8_bit_gray(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if transpose is None else image.transpose(transpose)


def _strip_tiff_metadata(image: TiffImagePlugin.TiffImageFile) -> None:
    """Keep only the orientation. Loading a TIFF applies it, and parses all remaining metadata, which may fail."""
    with suppress(Exception):
        image.getexif()
    image.info.pop("xmp", None)
    image.tag_v2.pop(Tag.XMLPacket, None)
    for tag in set(image.getexif()) - {Tag.Orientation}:
        del image.getexif()[tag]


def decode_image(data: bytes, name: str, allow_truncated: bool = False) -> Image.Image:
    """Decode a file's bytes to RGB. Errors start with `name`. `allow_truncated` pads a truncated JPEG with grey."""
    if get_suffix(name) in RAW_SUFFIXES:
        raise InputError(f"{name}: {_RAW_MESSAGE}")
    if allow_truncated and data.startswith(_JPEG_START):
        data += _JPEG_END
    try:
        with _pillow_settings:
            image = Image.open(io.BytesIO(data), formats=FORMATS)  # given a path, Pillow scrambles rotated TIFFs
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                if Tag.DNGVersion in image.tag_v2 or image.tag_v2.get(Tag.NewSubfileType) == 1 or data[8:11] == b"CR\2":
                    raise ValueError(f"it is {_RAW_MESSAGE}")
                _strip_tiff_metadata(image)
            return convert_to_rgb(image)
    except Image.DecompressionBombError:
        raise InputError(f"{name}: above the limit of {MAX_PIXELS // 10**6} megapixels; scale it down") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{name}: does not decode as an image ({', '.join(FORMATS)})") from None
    except MemoryError:
        raise
    except Exception as error:  # a corrupt file can raise almost any type
        if data.startswith(_JPEG_START) and "truncated" in str(error):
            raise TruncatedJpegError(f"{name}: a truncated JPEG") from None
        raise InputError(f"{name}: does not decode: {error}") from None


def read_bytes(path: Path | str) -> bytes:
    """A file's contents. An `OSError` becomes an `InputError`."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (creating a Path costs as much as reading a small file)
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}") from None


def read_image(path: Path | str) -> torch.Tensor:
    """Decode a file to an upright RGB tensor, uint8 `[3, H, W]`."""
    return torch.from_numpy(np.array(decode_image(read_bytes(path), str(path)))).permute(2, 0, 1).contiguous()


def resize_to_square(image: Image.Image, size: int) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """The uncropped image as `[size, size, 3]`, as evaluation uses it, and its original width and height."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)), image.size


def read_resized_image(path: Path | str, size: int) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Decode a file and apply `resize_to_square`."""
    return resize_to_square(decode_image(read_bytes(path), str(path)), size)
