import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.calibration.data_files import STRAYS, npy, open_dataset, picture, values
from trtcache.errors import InvalidCalibrationError
from trtcache.graph.summary import InputSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
PNG = picture(PIXELS)
PLAIN = {"scale": 1}


def image_input(*shape, dtype="float32"):
    return [InputSpec("x", dtype, shape)]


def first(folder, content, *shape, dtype="float32", **recipe):
    batch = next(open_dataset(folder, content, image_input(*shape, dtype=dtype), **PLAIN | recipe).batches())["x"]
    assert (batch.dtype, batch.flags.c_contiguous) == (dtype, True)
    return batch


def png_claiming(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


def test_mean_and_std_are_in_the_models_channel_order(tmp_path):
    recipe = {"channel_order": "bgr", "scale": "1/10", "mean": [1, 2, 3], "std": [1, 2, 4]}
    batch = first(tmp_path, picture(np.uint8([[[70, 80, 110]]])), "batch", 3, 1, 2, **recipe)
    np.testing.assert_allclose(batch, [[[[10, 10]], [[3, 3]], [[1, 1]]]], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize(
    ("shape", "recipe", "expected"),
    [
        ((1, 3, 30, 50), {}, PIXELS.transpose(2, 0, 1)[None]),
        (("n", "h", "w", 3), {"size": [30, 50]}, PIXELS[None]),
        ((None,) * 4, {"size": "30x50", "layout": "NHWC"}, PIXELS[None]),
        ((30, 50, 3), {}, PIXELS),
    ],
)
def test_layout_and_size_come_from_the_input_or_the_recipe(tmp_path, dtype, shape, recipe, expected):
    assert first(tmp_path, PNG, *shape, dtype=dtype, **recipe).tolist() == expected.tolist()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("recipe", "resized", "corner"),
    [
        ({}, (16, 16), (0, 0)),
        ({"resize": "crop"}, (26, 16), (5, 0)),
        ({"resize": "crop", "shorter_side": 20}, (33, 20), (8, 2)),
    ],
)
def test_resizing_equals_resizing_whole_and_then_cropping(tmp_path, interpolation, recipe, resized, corner):
    whole = np.asarray(Image.fromarray(PIXELS).resize(resized, Image.Resampling[interpolation.upper()]))
    batch = first(tmp_path, PNG, 16, 16, 3, interpolation=interpolation, **recipe)
    np.testing.assert_allclose(batch, whole[corner[1] :, corner[0] :][:16, :16], atol=1)


def test_letterbox_pads_evenly_before_scaling(tmp_path):
    content = picture(np.full((4, 8), 10, np.uint8))
    batch = first(tmp_path, content, 1, 1, 4, 4, resize="letterbox", pad_value=3, scale=2)
    assert batch[0, 0].tolist() == [[6] * 4, [20] * 4, [20] * 4, [6] * 4]


def palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.parametrize(
    ("content", "colour", "grey"),
    [
        (picture(Image.new("L", (2, 2), 77), "JPEG"), [77] * 3, 77),
        (picture(Image.new("LA", (2, 2), (77, 9))), [77] * 3, 77),
        (picture(Image.new("1", (2, 2), 1), "BMP"), [255] * 3, 255),
        (picture(Image.new("RGBA", (2, 2), (200, 100, 50, 9))), [200, 100, 50], 124),
        (picture(Image.new("RGB", (2, 2), (200, 100, 50)), "WEBP", lossless=True), [200, 100, 50], 124),
        (picture(palette(), transparency=b"\x00\x80"), [200, 100, 50], 124),
        (picture(palette(), "GIF"), [200, 100, 50], 124),
        (picture(Image.new("CMYK", (2, 2), (55, 155, 205, 0)), "JPEG", quality=100), [200, 100, 50], 124),
        *[(picture(np.full((2, 2), 257 * 77, "<u2"), kind), [77] * 3, 77) for kind in ("PNG", "TIFF", "PPM")],
        (picture(np.full((2, 2), 257 * 77, ">u2"), "TIFF"), [77] * 3, 77),
    ],
    ids=lambda value: "",
)
def test_every_kind_of_pixel_gives_0_to_255(tmp_path, content, colour, grey):
    assert first(tmp_path, content, 1, 2, 2, 3)[0, 0, 0].tolist() == colour
    assert first(tmp_path, content, 1, 1, 2, 2)[0, 0, 0].tolist() == [grey, grey]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = picture(PIXELS, kind, exif=exif)
    (tmp_path / "photo").write_bytes(content)
    with Image.open(tmp_path / "photo") as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    assert upright.shape[0] == (50 if orientation > 4 else 30)
    assert first(tmp_path, content, *upright.shape).tolist() == upright.tolist()


@pytest.mark.parametrize(("first_axis", "greys"), [("batch", [[1, 2], [3]]), (2, [[1, 2], [3, 1]])])
def test_a_zip_is_read_by_name_without_its_strays(tmp_path, first_axis, greys):
    names = {"c/unnamed": 3, "b/deep/1.png": 2, "a/0.JPG": 1}
    members = {name: picture(np.uint8([[grey]])) for name, grey in names.items()} | STRAYS
    data = open_dataset(tmp_path, members, image_input(first_axis, 1, 2, 2), **PLAIN)
    assert [[sample[0][0][0] for sample in batch] for batch in values(data)] == greys
    assert (data.samples, data.batch_count) == (3, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"<html>Not found</html>", "damaged"),
        (PNG[:-100], "damaged"),
        (PNG[:500] + bytes([PNG[500] ^ 1]) + PNG[501:], "damaged"),
        (picture(PIXELS, "JPEG")[:-200], "damaged"),
        (picture(np.float32([[0.5]]), "TIFF"), "floating-point"),
        *[(png_claiming(*size), "too large") for size in [(9000, 9000), (10**4, 10**4), (10**5, 10**5), (1, 10**5)]],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_and_not_skipped(tmp_path, content, message):
    data = open_dataset(tmp_path, {"0.png": PNG, "cats/1.jpg": content}, image_input(1, 3, 8, 8), **PLAIN)
    with pytest.raises(InvalidCalibrationError, match=f"'cats/1.jpg' in calibration_data .*{message}"):
        list(data.batches())


@pytest.mark.parametrize(
    ("inputs", "recipe", "message"),
    [
        (image_input(1, 3, 8, 8), {}, '"mean": \\[0.485'),
        (image_input(1, 3, 8, 8), {"mean": 0.5}, "at least a scale"),
        (image_input(1, 3, "h", "w"), PLAIN, "Set calibration.preprocess.size"),
        (image_input(1, 3, 8, 8), PLAIN | {"size": 9}, r"\[9, 9\] .*'x' is \[1, 3, 8, 8\]"),
        (image_input(1, 3, 8, 3), PLAIN, "Set calibration.preprocess.layout"),
        (image_input(1, 3, 8, 8), PLAIN | {"layout": "nhwc"}, "has 8 channels"),
        (image_input(1, 4, 8, 8), PLAIN, "no axis for the 1 or 3 channels"),
        (image_input(1, 1, 8, 8), PLAIN | {"mean": [1, 2, 3]}, "one channel"),
        (image_input(1, 3, 8, 8), PLAIN | {"resize": "crop", "shorter_side": 7}, "Give 8 or more"),
        (image_input(1, 3, 8, 8, dtype="uint8"), {"scale": "1/255"}, "is uint8"),
        (image_input(1, 3, 8, 8, dtype="float16"), PLAIN | {"std": 1e-3}, "do not fit"),
        (image_input(1, 128, dtype="int64"), PLAIN, r"'x' is int64 \[1, 128\]"),
        (image_input(1, 3, 8, 8) * 2, PLAIN, "the model has 2"),
        (image_input(2, 3, 8192, 8192), PLAIN, "1536 MiB; the limit is 1024 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recipe_that_does_not_fit_is_refused_at_once(tmp_path, inputs, recipe, message):
    with pytest.raises(InvalidCalibrationError, match=message):
        open_dataset(tmp_path, PNG, inputs, **recipe)


def test_a_recipe_is_refused_for_arrays(tmp_path):
    with pytest.raises(InvalidCalibrationError, match="applies to images"):
        open_dataset(tmp_path, npy(PIXELS[None]), image_input(1, 30, 50, 3, dtype="uint8"), **PLAIN)
