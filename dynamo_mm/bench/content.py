"""Seeded random text, images and videos, as parts of a chat message."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

Part = dict[str, Any]

PICTURE_SIZE = 512
VIDEO_SECONDS = 4
VIDEO_FRAME_RATE = 8

# Common enough to be one token each, so a word count is close to a token count.
_VOCABULARY = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work night point
    home water room mother area money story fact month lot study book eye job word business side
    kind head house service friend father power hour game line end member law car city name team
    minute idea body back parent face level office door health person art history party result
    change morning reason research girl moment air teacher force river tree road field light
    paper music table window garden market train stone bird fish horse food fire summer winter
    good new first last long great little own other old right big high different small large
    next early young important few public same able green blue white black warm cold quiet open
    make know take see come think look want give use find tell ask seem feel try leave call keep
    begin help talk turn start show hear play run move like live believe hold bring happen write
    sit stand lose pay meet include continue learn lead watch follow stop create speak read grow
    the of and to in for on with at by from about into over after under between through before
"""
WORDS = _VOCABULARY.split()


class RandomContent:
    """Equal seeds give equal content. Within one seed, nothing comes twice."""

    def __init__(self, *seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def words(self, count: int) -> str:
        return " ".join(self.random.choice(WORDS, count))

    def text(self, num_words: int) -> Part:
        return {"type": "text", "text": self.words(num_words)}

    def image(self, size: tuple[int, int] = (PICTURE_SIZE, PICTURE_SIZE)) -> Part:
        file = io.BytesIO()
        Image.fromarray(self._picture()).resize(size).save(file, "JPEG", quality=85)
        return _media_part("image_url", "image/jpeg", file)

    def as_new(self, picture: Image.Image) -> Part:
        """One pixel is changed, so that no server finds the picture in a cache."""
        picture, file = picture.convert("RGB"), io.BytesIO()
        picture.putpixel((0, 0), tuple(self.random.integers(224, 256, 3).tolist()))
        picture.save(file, "PNG", compress_level=1)
        return _media_part("image_url", "image/png", file)

    def video(self) -> Part:
        """A picture that pans, so that no two frames are alike."""
        import av

        picture = self._picture()
        file = io.BytesIO()
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", VIDEO_FRAME_RATE, {"preset": "veryfast"})
            stream.width = stream.height = PICTURE_SIZE
            for index in range(VIDEO_SECONDS * VIDEO_FRAME_RATE):
                frame = av.VideoFrame.from_ndarray(np.roll(picture, 8 * index, axis=1), "rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return _media_part("video_url", "video/mp4", file)

    def _picture(self) -> np.ndarray:
        # Smooth colour with some grain compresses as a photo does. Pure noise is far larger.
        colours = Image.fromarray(self.random.integers(0, 232, (16, 16, 3), dtype=np.uint8))
        smooth = colours.resize((PICTURE_SIZE, PICTURE_SIZE), Image.Resampling.BILINEAR)
        grain = self.random.integers(0, 24, (PICTURE_SIZE, PICTURE_SIZE, 3), dtype=np.uint8)
        return np.asarray(smooth) + grain


def _media_part(kind: str, media_type: str, file: io.BytesIO) -> Part:
    encoded = base64.b64encode(file.getvalue()).decode()
    return {"type": kind, kind: {"url": f"data:{media_type};base64,{encoded}"}}
