"""What FFmpeg and OpenCV make of YUV frames, and generated videos."""

import io

import cv2
from PIL import Image

PIXEL_FORMATS = {"nv12": "nv12", "i420": "yuv420p", "yuyv": "yuyv422"}


def by_opencv(frame, format):
    """OpenCV knows only BT.601 with limited range."""
    return cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}"))


def by_ffmpeg(frame, matrix, range):
    """`frame` is PyAV's. These flags turn off FFmpeg's shortcuts and its interpolation of chroma."""
    from av.video.reformatter import Interpolation

    return frame.to_ndarray(
        format="rgb24",
        src_colorspace=matrix.replace("bt", "itu"),
        src_color_range={"limited": "MPEG", "full": "JPEG"}[range],
        interpolation=Interpolation.POINT
        | Interpolation.ACCURATE_RND
        | Interpolation.FULL_CHR_H_INT,
    )


def wrapped(array, format):
    import av

    return av.VideoFrame.from_ndarray(array, format=PIXEL_FORMATS[format])


def converted(image, format):
    """A Pillow image as a frame with FFmpeg's own padding."""
    import av

    return av.VideoFrame.from_image(image).reformat(format=PIXEL_FORMATS[format])


def video(photo, sizes, count, codec="libx264", pixels="yuv420p", container="mpegts"):
    """`count` frames of a photo at each (height, width) in turn. MPEG-TS files can be joined."""
    import av

    data = b""
    for height, width in sizes:
        picture = av.VideoFrame.from_image(Image.open(photo).resize((width, height)))
        frame = picture.reformat(format=pixels, dst_colorspace="itu601")
        file = io.BytesIO()
        with av.open(file, "w", format=container) as output:
            stream = output.add_stream(codec, 25, width=width, height=height, pix_fmt=pixels)
            stream.codec_context.colorspace = frame.colorspace
            for index in range(count):
                frame.pts = index
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
        data += file.getvalue()
    return data
