"""Like NVDEC, the decoder here gets the bitstream's bytes and nothing from the container."""

import importlib

import pytest

av = pytest.importorskip("av")
videos = importlib.import_module("videos")
bitstream = importlib.import_module("gpu_mat._video.bitstream")


def pixels(frames):
    return [it.to_ndarray().tobytes() for it in frames]


def packets(container):
    return [it for it in container.demux(video=0) if it.size]


def from_bytes_alone(stream, coded):
    parameters = bitstream.Parameters(stream)
    assert parameters.change_at(coded[0])
    read = parameters.bitstream().read
    decoder = av.CodecContext.create(stream.codec_context.name, "r")
    frames = [frame for it in coded for frame in decoder.decode(av.Packet(read(it)))]
    return pixels(frames + decoder.decode(None))


def from_container(path):
    with av.open(path) as container:
        return pixels(container.decode(video=0))


# NUT keeps the parameters apart from the frames, in the form that RTSP gives them.
@pytest.mark.parametrize(
    ("codec", "kind"),
    [(codec, kind) for codec in ("libx264", "libx265") for kind in ("mp4", "mkv", "ts", "nut")]
    + [("libsvtav1", "mp4"), ("libsvtav1", "ivf"), ("libvpx-vp9", "webm")],
)
def test_the_bytes_give_every_frame(codec, kind, tmp_path):
    videos.write(path := f"{tmp_path}/clip.{kind}", codec=codec)
    with av.open(path) as container:
        found = from_bytes_alone(container.streams.video[0], packets(container))
    assert len(found) == 12
    assert found == from_container(path)


def test_a_start_at_a_key_frame_that_has_no_parameters_is_refused(tmp_path):
    options = {"x264-params": "open-gop=1:keyint=6:min-keyint=6:scenecut=0"}
    videos.write(path := f"{tmp_path}/clip.mp4", times=range(0, 960, 40), options=options)
    with av.open(path) as container:
        coded = packets(container)
        start = [at for at, it in enumerate(coded) if it.is_keyframe][1]
        with pytest.raises(bitstream.Unsupported, match="lacks the stream's parameters"):
            from_bytes_alone(container.streams.video[0], coded[start:])


def test_a_new_size_is_a_change_and_gets_none_of_the_old_parameters(tmp_path):
    parts = []
    for size in (240, 320), (240, 320), (144, 176):
        videos.write(str(part := tmp_path / "part.ts"), size=size)
        parts.append(part.read_bytes())
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    with av.open(str(path)) as container:
        parameters = bitstream.Parameters(container.streams.video[0])
        keys = [it for it in packets(container) if it.is_keyframe]
        assert [parameters.change_at(it) for it in keys] == [True, False, True]
        own = bytes(keys[-1])
        assert parameters.bitstream().read(keys[-1]) == own
