"""Image loading: EXIF orientation, transparency and high bit depths."""

import io
from os import PathLike

import numpy as np
from PIL import Image, ImageOps

from dbs_hf.errors import DataError

ImageSource = Image.Image | str | PathLike[str] | bytes  # bytes are a file's content


def read_image(source: ImageSource) -> Image.Image:
    """Return an RGB image with its EXIF orientation applied, composited on a white background."""
    if isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source)
        if image.mode.startswith(("I", "F")):
            image = _convert_to_8_bit(image, is_16_bit=image.mode.startswith("I;16") or source.format in ("PNG", "PPM"))
        if image.mode != "RGB" or "transparency" in image.info:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    name = "the embedded file" if isinstance(source, bytes) else source
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            return read_image(Image.open(file))
    except Image.UnidentifiedImageError:
        raise DataError(f"{name} is not an image in a format that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the image {name}: {getattr(error, 'strerror', None) or error}") from error


def _convert_to_8_bit(image: Image.Image, is_16_bit: bool) -> Image.Image:
    """Rescale a 16-bit, 32-bit or float greyscale image to 8 bits. Pillow's `convert` would clip it."""
    pixels = np.asarray(image)
    levels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = float(levels.min()), float(levels.max())
    if is_16_bit and image.mode != "F":
        black, white = 0.0, 65535.0
    else:  # no white level is stored: use the first standard range that fits, or else min-max normalisation
        scales = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        ranges = ((0.0, float(scale)) for scale in scales if -0.1 * scale <= low and high <= 1.1 * scale)
        black, white = next(ranges, (low, max(high, low + 1)))
    grey = ((levels - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[pixels == transparent] = 255
    return Image.fromarray(grey)
