"""What FFmpeg and OpenCV make of YUV frames."""

import cv2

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
