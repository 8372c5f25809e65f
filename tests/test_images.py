"""Image files in common formats and with malformed metadata decode to the expected pixels."""

import struct
import zlib

import numpy as np
import pytest
from PIL import BmpImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin

import fourierdg as fdg

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GRAY = RGB[..., 0]
PALETTE = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
PALETTE.putpalette(RGB.tobytes())


def read_pixels(path):
    return fdg.read_image(path).permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.BMP", Image.fromarray(RGB), {}, RGB),
        ("a.tif", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        ("a.webp", Image.fromarray(RGB), {"lossless": True}, RGB),
        ("png 画像.jpg", Image.fromarray(RGB), {"format": "PNG"}, RGB),
        ("palette.png", PALETTE, {}, RGB),
        ("grey.png", Image.fromarray(GRAY), {}, GRAY[..., None]),
        ("bit.png", Image.fromarray(GRAY > 127), {}, 255 * (GRAY[..., None] > 127)),
        ("16.png", Image.fromarray(GRAY.astype(np.uint16) * 257), {}, GRAY[..., None]),
        ("16.tif", Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2")), {}, GRAY[..., None]),
        ("sketch.png", Image.fromarray(np.dstack([0 * RGB, GRAY])), {}, 255 - GRAY[..., None]),
        ("transparent png.jpg", Image.new("RGBA", (8, 6)), {"format": "PNG"}, 255),
        ("clear.png", Image.new("P", (8, 6)), {"transparency": 0}, 255),
    ],
)
def test_formats_and_modes(tmp_path, name, image, options, expected):
    image.save(tmp_path / name, **options)
    assert np.array_equal(read_pixels(tmp_path / name), np.broadcast_to(expected, RGB.shape))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_pixels(tmp_path / "a.png"), RGB)


def test_pixel_limit(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(fdg.InputError, match=r"huge\.png.*80 megapixels"):
        fdg.read_image(tmp_path / "huge.png")


INVERSE_ORIENTATIONS = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    8: lambda a: np.rot90(a, -1),
}


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "CMYK", "I", "I;16"])
def test_tiff_orientation(tmp_path, mode, compression):
    for orientation, invert_orientation in INVERSE_ORIENTATIONS.items():
        values = invert_orientation(GRAY)
        image = (
            Image.fromarray(values.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(values).convert(mode)
        )
        image.save(tmp_path / "a.tif", exif=create_exif(orientation), compression=compression)
        assert np.array_equal(read_pixels(tmp_path / "a.tif")[..., 0], GRAY)


@pytest.mark.parametrize(("dtype", "scale"), [("i4", 1), ("i4", 257), ("f4", 1), ("f4", 1 / 255), ("f4", 257)])
def test_32_bit_images(tmp_path, dtype, scale):
    Image.fromarray((GRAY.astype(float) * scale).astype(dtype)).save(tmp_path / "a.tif")
    assert np.array_equal(read_pixels(tmp_path / "a.tif")[..., 0], GRAY)


@pytest.mark.parametrize(("dtype", "scale"), [("i4", 4), ("i4", 2**20), ("i4", -1), ("f4", 0.01), ("f4", np.nan)])
def test_32_bit_images_with_unknown_range_are_rejected(tmp_path, dtype, scale):
    Image.fromarray((GRAY.astype(float) * scale).astype(dtype)).save(tmp_path / "a.tif")
    with pytest.raises(fdg.InputError, match="no known range"):
        read_pixels(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "tags"), [("a.NEF", {}), ("a.arw", {}), ("dng.tif", {50706: b"\1\4\0\0"}), ("nef.tif", {254: 1})]
)
def test_camera_raw_files_are_rejected(tmp_path, name, tags):
    Image.fromarray(RGB).save(tmp_path / name, "TIFF", tiffinfo=tags)
    with pytest.raises(fdg.InputError, match="camera raw"):
        read_pixels(tmp_path / name)


def create_png_chunk(chunk_type, content, checksum=None):
    return len(content).to_bytes(4) + chunk_type + content + (checksum or zlib.crc32(chunk_type + content).to_bytes(4))


def create_jpeg_segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


MALFORMED_METADATA = {
    "large text.png": create_png_chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(3_000_000))),
    "large profile.png": create_png_chunk(b"iCCP", b"k\0\0" + zlib.compress(bytes(3_000_000))),
    "wrong checksum.png": create_png_chunk(b"tEXt", b"k\0v", b"oops"),
    "short resolution.png": create_png_chunk(b"pHYs", b"\0"),
    "short header.jpg": create_jpeg_segment(0xE0, b"JFIF\0"),
    "short profile.jpg": create_jpeg_segment(0xE2, b"ICC_PROFILE\0"),
    "odd Photoshop.jpg": create_jpeg_segment(0xED, b"Photoshop 3.0\08BIM\3\xed"),
    "odd previews.jpg": create_jpeg_segment(0xE2, b"MPF\0nonsense"),
}


@pytest.mark.parametrize("name", MALFORMED_METADATA)
def test_malformed_metadata_is_ignored(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(RGB).save(path, exif=create_exif(6))
    expected = read_pixels(path)
    data = path.read_bytes()
    offset = 33 if name.endswith(".png") else 2
    path.write_bytes(data[:offset] + MALFORMED_METADATA[name] + data[offset:])
    assert expected.shape == (8, 6, 3)
    assert np.array_equal(read_pixels(path), expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_malformed_exif_is_ignored(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(RGB).save(path)
    expected = read_pixels(path)
    exif = create_exif(6)
    exif[305] = "abcdefgh"  # then retagged as the resolution, which is a number
    Image.fromarray(RGB).save(path, exif=exif.tobytes().replace(b"\x01\x31\x00\x02", b"\x01\x1a\x00\x02"))
    assert np.array_equal(read_pixels(path), np.rot90(expected, -1))
    Image.fromarray(RGB).save(path, exif=b"Exif\0\0nonsense")
    assert np.array_equal(read_pixels(path), expected)


def test_tiff_with_invalid_metadata_offset(tmp_path):
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.tif", tiffinfo={274: 6, 40965: 10**6, 700: b"\xff"})
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), RGB)


def test_pillow_settings_of_other_libraries_have_no_effect(tmp_path, monkeypatch):
    header = b"BM" + struct.pack("<6I2H6I", 54 + 192, 0, 54, 40, 8, 6, 1, 32, 0, 192, 0, 0, 0, 0)
    pixels = np.dstack([RGB[::-1, :, ::-1], 0 * GRAY])  # under this header the fourth byte is padding, not alpha
    (tmp_path / "a.bmp").write_bytes(header + pixels.tobytes())
    truncated_path = tmp_path / "cut.png"
    Image.fromarray(RGB).save(truncated_path)
    truncated_path.write_bytes(truncated_path.read_bytes()[:100])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    monkeypatch.setattr(BmpImagePlugin, "USE_RAW_ALPHA", True)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert np.array_equal(read_pixels(tmp_path / "a.bmp"), RGB)
    assert Image.MAX_IMAGE_PIXELS == 4
    with pytest.raises(fdg.InputError, match="truncated"):
        read_pixels(truncated_path)


def test_pillow_parsers_are_restored_after_decoding(tmp_path):
    markers = JpegImagePlugin.MARKER
    stream_class = PngImagePlugin.PngStream
    Image.fromarray(RGB).save(tmp_path / "a.png")
    read_pixels(tmp_path / "a.png")
    assert JpegImagePlugin.MARKER is markers
    assert PngImagePlugin.PngStream is stream_class


def test_corrupt_transparency_is_rejected(tmp_path):
    path = tmp_path / "a.png"
    PALETTE.save(path)
    data = path.read_bytes()
    offset = data.index(b"IDAT") - 4
    path.write_bytes(data[:offset] + create_png_chunk(b"tRNS", b"\0", b"oops") + data[offset:])
    with pytest.raises(fdg.InputError, match="does not decode"):
        read_pixels(path)
