"""An annotation is made for an image of one size."""

from loader_server.errors import BadSample


def check_same_size(image: tuple[int, int], other: tuple[int, int], described: str) -> None:
    """Sizes are height and width. `described` leads up to the other size: "its mask m.png is"."""
    if image == other:
        return
    message = f"is {image[1]} x {image[0]}, but {described} {other[1]} x {other[0]}"
    if image == other[::-1]:
        message += (
            ". One is turned: if the photo has an EXIF orientation, `exif: apply` suits labels drawn on it "
            "upright, and `exif: ignore` labels drawn on it as stored"
        )
    raise BadSample(message)
