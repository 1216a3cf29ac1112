"""The script of the video tests' own pool: it writes videos, and says what FFmpeg makes of them."""

import contextlib
import os
import signal
import sys
import time
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation

EXACT = Interpolation.POINT | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
MATRICES = {"itu709": 1, "itu601": 6, "bt2020": 9}
SLICE_WITHOUT_PARAMETERS = b"\0\0\1\x41\xc4\x55\x55\x55"


def picture(height, width, index):
    """No two are alike, and none looks the same when it is turned."""
    y, x = np.mgrid[:height, :width]
    pixels = np.stack(
        [30 + 190 * x // width, 30 + 190 * y // height, 30 + (x // 8 + 9 * index) % 190], 2
    )
    pixels[8:40, 3 * index % (width // 2) :][:, :32] = 210, 40, 40
    return av.VideoFrame.from_ndarray(pixels.astype(np.uint8), format="rgb24")


def add_stream(output, size, codec, pixels, matrix="itu709", full=False, options=None):
    quiet = {"libx265": {"x265-params": "log-level=none"}, "libvpx-vp9": {"cpu-used": "8"}}
    stream = output.add_stream(codec, 25, options=quiet.get(codec, {}) | (options or {}))
    context = stream.codec_context
    context.height, context.width = size
    context.pix_fmt, context.time_base = pixels, Fraction(1, 1000 if codec != "mpeg2video" else 25)
    if "yuv" in pixels:
        context.colorspace, context.color_range = MATRICES[matrix], 2 if full else 1
    levels = {"dst_colorspace": matrix, "dst_color_range": "JPEG" if full else "MPEG"}

    def write(index, ms):
        frame = picture(*size, index).reformat(format=pixels, **(levels if "yuv" in pixels else {}))
        frame.pts, frame.time_base = ms, Fraction(1, 1000)
        output.mux(stream.encode(frame))

    return stream, write


def write(path, size=(240, 320), codec="libx264", pixels="yuv420p", times=None, turn=None, **more):
    os.environ["SVT_LOG"] = "0"
    options = {"movflags": "faststart"} if path.endswith(".mp4") else {}
    with av.open("file:" + path, "w", options=options) as output:
        stream, add = add_stream(output, size, codec, pixels, **more)
        if turn:
            stream.set_display_rotation(-turn[0], hflip=turn[1])
        for index, ms in enumerate(times or range(0, 480, 40)):
            add(index, ms)
        output.mux(stream.encode())


def load(path):
    global expected
    with av.open("file:" + path) as container:
        expected = list(container.decode(video=0))
    return [
        round(1000 * (it.time - expected[0].time)) if it.time is not None else None
        for it in expected
    ]


def difference(index, mat, turn):
    """The most levels by which a picture differs from FFmpeg's."""
    # With chroma in the centre, each sample serves the same pixels as in FFmpeg's default conversion.
    expected[index].chroma_location = 2
    pixels = expected[index].to_ndarray(format="rgb24", interpolation=EXACT)
    pixels = np.rot90(pixels, -turn[0] // 90)
    pixels = pixels[:, ::-1] if turn[1] else pixels
    assert pixels.shape == mat.shape, (pixels.shape, mat.shape)
    return int(
        abs(np.frombuffer(mat.tobytes(), np.uint8).reshape(mat.shape) - pixels.astype(int)).max()
    )


def packet_ends(path):
    with av.open(path) as container:
        return [it.pos + it.size for it in container.demux(video=0) if it.size]


def camera(url):
    """Sends 50 frames a second to an RTSP server. After a SIGUSR1, none of them can be decoded."""
    faults = []
    signal.signal(signal.SIGUSR1, lambda *_: faults.append(True))
    with av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"}) as output:
        options = {"tune": "zerolatency", "preset": "ultrafast", "g": "10"}
        stream, add = add_stream(output, (144, 176), "libx264", "yuv420p", options=options)
        start = time.monotonic()
        for index in range(30_000):
            if faults:
                packet = av.Packet(SLICE_WITHOUT_PARAMETERS)
                packet.stream, packet.time_base = stream, Fraction(1, 1000)
                packet.pts = packet.dts = 20 * index
                output.mux(packet)
            else:
                add(index, 20 * index)
            if index == 1:
                print("ready", flush=True)
            time.sleep(max(0, start + index / 50 - time.monotonic()))


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        camera(sys.argv[1])
