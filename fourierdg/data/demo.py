"""Generates the demo: four digit domains that need no download. docs/data.md describes and credits them."""

__lazy_modules__ = ["matplotlib", "sklearn.datasets"]  # slow to import, and only needed on first use

from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from sklearn.datasets import load_digits, load_sample_images

from fourierdg.data.cache import get_or_create_directory
from fourierdg.files import data_home, hash_file

_FONTS = {
    "printed": ["DejaVuSans", "DejaVuSans-BoldOblique", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "DejaVuSansMono-Bold",
                "STIXGeneral", "STIXGeneralBolIta", "cmtt10"],
    "cluttered": ["DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSerif", "DejaVuSerif-BoldItalic", "DejaVuSansMono",
                  "DejaVuSansMono-BoldOblique", "STIXGeneralBol", "cmss10"],
}  # fmt: skip


def _render_handwritten(digit: NDArray[np.float64], rng: np.random.Generator) -> Image.Image:
    width = int(rng.integers(22, 28))
    height = int(rng.integers(20, 26))
    strokes = Image.fromarray((digit * 255 / 16).astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    image = Image.new("RGB", (32, 32))
    image.paste(strokes, (int((32 - width) // 2 + rng.integers(-1, 2)), int((32 - height) // 2 + rng.integers(-1, 2))))
    return image


def _blend_with_photo(digit: Image.Image, photo: NDArray[np.uint8], rng: np.random.Generator) -> Image.Image:
    top, left = rng.integers(0, np.array(photo.shape[:2]) - 32)
    return Image.fromarray(np.abs(photo[top : top + 32, left : left + 32] - np.asarray(digit, int)).astype(np.uint8))


def _render_printed(label: int, font_path: Path, cluttered: bool, rng: np.random.Generator) -> Image.Image:
    def sample_color(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.integers(low, high, 3).tolist())

    background = sample_color(140 if cluttered else 225, 256)
    color = sample_color(0, 100 if cluttered else 60)
    if cluttered and rng.random() < 0.5:
        background, color = color, background
    image = Image.new("RGB", (96, 96), background)  # twice the final size, with a margin for the rotation
    draw = ImageDraw.Draw(image)
    font = ImageFont.truetype(font_path, int(rng.integers(52, 66)))
    x, y = (48 + rng.integers(-3, 4, 2)).tolist()
    if cluttered:
        for _ in range(3):
            draw.line(rng.integers(0, 96, 4).tolist(), sample_color(0, 256), width=2)
        for side in (-1, 1):
            draw.text((x + side * 0.66 * font.size, y + 0.36 * font.size), str(rng.integers(10)), color, font, "ms")
    draw.text((x, y + 0.36 * font.size), str(label), color, font, "ms")
    image = image.rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR).crop((16, 16, 80, 80))
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5) * cluttered)).reduce(2)


def _write_demo(directory: Path) -> None:
    def save_image(image: Image.Image, domain: str, label: int, index: int) -> None:
        (directory / domain / str(label)).mkdir(parents=True, exist_ok=True)
        image.save(directory / domain / str(label) / f"{index:04}.png")

    rng = np.random.default_rng(0)
    digits = load_digits()
    photos = load_sample_images().images
    for position, index in enumerate(rng.permutation(len(digits.target)).tolist()):
        image = _render_handwritten(digits.images[index], rng)
        if position % 2:
            save_image(_blend_with_photo(image, photos[rng.integers(2)], rng), "blended", digits.target[index], index)
        else:
            save_image(image, "handwritten", digits.target[index], index)
    for domain, fonts in _FONTS.items():
        for index in range(900):
            font_path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{fonts[index // 10 % len(fonts)]}.ttf")
            save_image(_render_printed(index % 10, font_path, domain == "cluttered", rng), domain, index % 10, index)


def get_demo_directory() -> Path:
    """The cached directory with the demo's `<domain>/<class>/<image>` files, generated on first use."""
    return get_or_create_directory(data_home() / "demo-images" / hash_file(__file__)[:16] / "digits", _write_demo)
