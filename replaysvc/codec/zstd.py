"""One zstd frame, which states its size."""

from collections import defaultdict
from typing import Any

import zstandard

from replaysvc.codec.framing import BadPart, Bytes, Output

_MAX_WINDOW_LOG = 27
_DEFAULT_WINDOW_BYTES = 1 << 19
_SMALL_BYTES = 1 << 15
_IDLE_CONTEXTS = 16  # those of a burst of threads are let go
_READ_INTO = zstandard.ZstdDecompressionReader.readinto
# Before 0.26, which needs Python 3.11, the one-shot decoder takes some frames that the streaming one refuses.
_ONE_SHOT_IS_LAX = tuple(map(int, zstandard.__version__.split(".")[:2])) < (0, 26)

# A zstd context crashes if two threads share it, and one for each of a server's threads
# would cost more than its cache. So they are borrowed from these lists.
_compressors: defaultdict[tuple[int, bool], list[zstandard.ZstdCompressor]] = defaultdict(list)
_decompressors: list[zstandard.ZstdDecompressor] = []


def compress(data: Bytes, level: int) -> bytes:
    large = len(data) > _DEFAULT_WINDOW_BYTES
    idle = _compressors[level, large]
    try:
        compressor = idle.pop()
    except IndexError:
        wide = zstandard.ZstdCompressionParameters(compression_level=level, window_log=_MAX_WINDOW_LOG)
        compressor = zstandard.ZstdCompressor(level, compression_params=wide if large else None)
    packed = compressor.compress(data)
    _give_back(idle, compressor)
    return packed


def _give_back(idle: list[Any], context: Any) -> None:
    if len(idle) < _IDLE_CONTEXTS:
        idle.append(context)


def _borrow_decompressor() -> zstandard.ZstdDecompressor:
    try:
        return _decompressors.pop()
    except IndexError:
        return zstandard.ZstdDecompressor()


def decompress(frame: Bytes, size: int) -> bytes:
    decompressor = _borrow_decompressor()
    data = decompressor.decompress(_of_size(frame, size))
    _give_back(_decompressors, decompressor)
    return data


def decompress_deferred(out: Output) -> None:
    """Last first, since a frame's place may reach back over those before it.

    No bytecode runs between frames, so decoding threads seldom meet at the GIL.
    """
    decompressor, (frames, places) = _borrow_decompressor(), zip(*reversed(out.deferred), strict=True)
    # A cut frame returns short, with no error.
    if sum(map(_READ_INTO, map(decompressor.stream_reader, frames), places)) != sum(map(len, places)):
        raise BadPart("its zstd frame is cut short")
    _give_back(_decompressors, decompressor)


def _of_size(frame: Bytes, size: int) -> Bytes:
    if zstandard.frame_content_size(frame) != size:
        raise BadPart("its zstd frame has another size than its rows")
    return frame


class Zstd:
    fixed_width = False

    def check(self, payload: Bytes, whole: int, row_bytes: int) -> None:
        if (size := _decoded_size(payload, whole)) != whole:
            raise BadPart(f"it holds {size} bytes, but its rows need {whole}")

    def decode(self, payload: Bytes, whole: int, skip: int, out: Output, low: int, high: int) -> None:
        # The skipped rows must be decoded too. If the bytes before this part's place are still to be
        # filled, they can land there, which saves a copy.
        if whole > _SMALL_BYTES and low - skip >= out.written:
            out.deferred.append((_of_size(payload, whole), out.data[low - skip : high]))
        else:
            out.data[low:high], out.written = (
                memoryview(decompress(payload, whole))[skip : skip + high - low],
                high,
            )


def _decoded_size(frame: Bytes, expected: int) -> int:
    if not 0 < len(frame) <= expected + 1024 or frame[:4] != zstandard.FRAME_HEADER or not expected:
        raise BadPart("it is not a zstd frame of a fitting size")
    try:
        # zstd allocates the size that a frame states, so look at it first.
        stated = zstandard.get_frame_parameters(frame)
        if stated.content_size != expected:
            raise BadPart(f"its zstd frame must state the {expected} bytes that its rows need")
        # With a smaller window, streaming and one-shot decoders can disagree about a frame.
        if not expected <= stated.window_size <= 1 << _MAX_WINDOW_LOG:
            raise BadPart("its zstd window must span the whole frame")
        decompressor = _borrow_decompressor()
        size = len(decompressor.decompress(frame, allow_extra_data=False))
        if _ONE_SHOT_IS_LAX:
            reader = decompressor.stream_reader(frame)
            size = len(reader.read(1)) + len(reader.read(expected))  # one read would decode in one shot
    except zstandard.ZstdError as error:
        raise BadPart(f"zstd cannot decode it ({error})") from None
    _give_back(_decompressors, decompressor)
    return size
