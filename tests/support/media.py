"""Makers of images, clips and embedding files, and a media server on loopback."""

import base64
import io
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pillow_heif
import torch
from PIL import Image

pillow_heif.register_heif_opener()


def picture(width=64, height=48, seed=0):
    """Smooth colours with no symmetry, so it survives lossy formats and shows any flip."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def image_bytes(image=None, format="PNG", **options):
    file = io.BytesIO()
    (image or picture()).save(file, format, **options)
    return file.getvalue()


def data_url(content, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def image_url(width=64, height=48, seed=0):
    return data_url(image_bytes(picture(width, height, seed)))


def torch_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def clip_frames(count, width=64, height=48, seed=0):
    """A still background with a square that moves and changes colour in every frame."""
    frames = [np.array(picture(width, height, seed)) for _ in range(count)]
    side = max(1, min(width, height) // 3)
    for index, frame in enumerate(frames):
        left = index * 3 % (width - side + 1)
        frame[:side, left : left + side] = (index * 37 % 256, index * 11 % 256, index % 256)
    return frames


def clip_bytes(frames, fps=10, **settings):
    """Lossless by default. `times` gives a variable rate, and `prepare` edits the stream."""
    # For root, SVT-AV1 makes its caller a real-time thread, which every later thread would inherit.
    with ThreadPoolExecutor(1) as passing:
        return passing.submit(_encode_clip, frames, fps, **settings).result()


def _encode_clip(
    frames,
    fps,
    *,
    container="mp4",
    codec="libx264rgb",
    pixel_format="rgb24",
    options=None,
    container_options=None,
    times=None,
    prepare=None,
):
    file = io.BytesIO()
    tick = Fraction(1, 1000) if times else 1 / Fraction(fps)
    with av.open(file, "w", format=container, container_options=container_options) as output:
        defaults = {"qp": "0", "preset": "ultrafast"} if codec == "libx264rgb" else {}
        stream = output.add_stream(codec, rate=fps, options=defaults | (options or {}))
        stream.height, stream.width, channels = frames[0].shape
        stream.pix_fmt = pixel_format
        stream.codec_context.time_base = tick
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if channels == 3 else "rgba")
            frame.pts = round(times[index] * 1000) if times else index
            frame.time_base = tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def video_url(seconds=4, fps=5, width=64, height=48, seed=0):
    frames = clip_frames(round(seconds * fps), width, height, seed)
    return data_url(clip_bytes(frames, fps), "video/mp4")


class MediaServer:
    """A context manager. `requests` counts GETs by path, and `connections` counts connections."""

    def __init__(self):
        self.requests = Counter()
        self.connections = 0
        self._routes = {}
        self._closing = threading.Event()
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def setup(self):
                owner.connections += 1
                super().setup()

            def do_GET(self):
                owner.requests[self.path] += 1
                with suppress(ConnectionError):
                    owner._routes.get(self.path, lambda h: _answer(h, 404))(self)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def serve(self, path, content, *, once=False, headers=None):
        """Like each of the methods below, this returns the link."""

        def respond(handler):
            if once and self.requests[path] > 1:
                _answer(handler, 410)
            else:
                _answer(handler, 200, content, {"Content-Length": len(content)} | (headers or {}))

        return self._route(path, respond)

    def redirect(self, path, location):
        return self._route(path, lambda h: _answer(h, 302, headers={"Location": location}))

    def endless(self, path, piece=b"x", pause=0.0):
        def respond(handler):
            _answer(handler, 200)
            while not self._closing.wait(pause):
                handler.wfile.write(piece)

        return self._route(path, respond)

    def _route(self, path, respond):
        self._routes[path] = respond
        return f"http://{self.host}{path}"


def _answer(handler, status, content=b"", headers=None):
    handler.send_response(status)
    for name, value in (headers or {}).items():
        handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(content)
