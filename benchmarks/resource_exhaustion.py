"""Measure a local replica on requests that cost far more time or memory than their size implies."""

import json
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress

import click
import numpy as np
import psutil
from PIL import ExifTags, Image

from benchmarks.load import Call, make_batch_call, make_image_call, make_text_call, open_connection
from benchmarks.samples import EXAMPLE_IMAGE_PATH, encode_image, make_photo
from benchmarks.servers import Replica
from service.terminal import print_table

LARGE_BODY_BYTES = 32_000_000
PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk


def make_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def make_black_png(width: int, height: int) -> bytes:
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = make_png_chunk(b"IDAT", zlib.compress(bytes((width + 1) * height), 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + make_png_chunk(b"IEND", b"")


def make_oversized_frame_gif() -> bytes:
    """Return a 1 x 1 GIF with a 40,000 x 40,000 frame, disposed by restoring the background."""
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0x80, 0, 0) + bytes(6)
    frame = b"," + struct.pack("<HHHHB", 0, 0, 40_000, 40_000, 0)
    return screen + b"\x21\xf9\x04\x08\0\0\0\0" + frame + b"\x02\x02\x44\x01\0;"


def make_oversized_tile_tiff() -> bytes:
    """Return a 16 x 16 TIFF that declares one 40,000 x 40,000 tile."""
    data = zlib.compress(bytes(256))
    tags = {
        ExifTags.Base.ImageWidth: 16,
        ExifTags.Base.ImageLength: 16,
        ExifTags.Base.BitsPerSample: 8,
        ExifTags.Base.Compression: 8,  # Deflate
        ExifTags.Base.PhotometricInterpretation: 1,  # greyscale
        ExifTags.Base.TileWidth: 40_000,
        ExifTags.Base.TileLength: 40_000,
        ExifTags.Base.TileOffsets: 8,
        ExifTags.Base.TileByteCounts: len(data),
    }
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items()]
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    return header + data + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


def make_text_chunk_png(chunk_count: int = 200) -> bytes:
    chunk = make_png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(7_900_000)))
    file = EXAMPLE_IMAGE_PATH.read_bytes()
    return file[:PNG_HEADER_BYTES] + chunk * chunk_count + file[PNG_HEADER_BYTES:]


def make_many_scan_jpeg(side: int = 7_900, scans: int = 5_000) -> bytes:
    """Return a progressive JPEG whose last scan is repeated `scans` times."""
    file = encode_image(Image.new("L", (side, side), 200), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    return file[:-2] + last_scan * scans + file[-2:]


def make_hex_ids(count: int) -> str:
    """Return `count` random 30-character words, the worst case for WordPiece tokenisation."""
    return np.random.default_rng(0).bytes(15 * count).hex(" ", 15)


def _make_plain_text_call(body: bytes, charset_parameter: str) -> Call:
    return Call("/classify/text", body, f"text/plain; {charset_parameter}")


def _make_multipart_call(body: bytes) -> Call:
    return Call("/classify/text", body, "multipart/form-data; boundary=a")


def _make_max_size_call(image_format: str, mode: str, **options: object) -> Call:
    image = Image.open(EXAMPLE_IMAGE_PATH).resize((8000, 8000)).convert(mode)
    return make_image_call(encode_image(image, image_format, **options))


# Requests that are cheap to construct. The tests send these too.
FAST_CALL_FACTORIES: dict[str, Callable[[], Call]] = {
    "GIF with a huge frame": lambda: make_image_call(make_oversized_frame_gif()),
    "TIFF with a huge tile": lambda: make_image_call(make_oversized_tile_tiff()),
    "PNG with 200 text chunks": lambda: make_image_call(make_text_chunk_png()),
    "PNG of 1 x 64,000,000": lambda: make_image_call(make_black_png(1, 64_000_000)),
    "punycode": lambda: _make_plain_text_call(b"a" * 2_000_000, "charset=punycode"),
    "UTF-7 surrogate": lambda: _make_plain_text_call(b"+2D0-", "charset=utf-7"),
    "NUL in the charset": lambda: _make_plain_text_call(b"good", "charset*=utf-8''utf%008"),
    "layer names": lambda: Call(
        "/classify/text", json.dumps({"text": "a", "feature_maps": "ab," * 10**7}).encode()
    ),
    "multipart headers": lambda: _make_multipart_call(
        b"--a\r\n" + b"a: b\r\n" * 5_000_000 + b"\r\n--a--"
    ),
    "630 hex ids": lambda: make_text_call(make_hex_ids(630)),
}
SLOW_CALL_FACTORIES: dict[str, Callable[[], Call]] = {
    "PNG of 64,000,000 x 1": lambda: make_image_call(make_black_png(64_000_000, 1)),
    "JPEG with 5,000 scans": lambda: make_image_call(make_many_scan_jpeg()),
    "64-megapixel RGBA AVIF": lambda: _make_max_size_call("AVIF", "RGBA", speed=10),
    "64-megapixel RGBA PNG": lambda: _make_max_size_call("PNG", "RGBA", compress_level=1),
    "64-megapixel WebP": lambda: _make_max_size_call("WEBP", "RGB", method=0),
    "64-megapixel RGBA WebP": lambda: _make_max_size_call("WEBP", "RGBA", method=0),
    "64-megapixel progressive JPEG": lambda: _make_max_size_call("JPEG", "RGB", progressive=True),
    "48-megapixel AVIF": lambda: make_image_call(
        encode_image(make_photo(8000, 6000), "AVIF", speed=10, quality=30)
    ),
    "eight 64-megapixel JPEGs": lambda: make_batch_call(
        [_make_max_size_call("JPEG", "RGB", progressive=True).body] * 8
    ),
    "2,000,000 characters of hex ids": lambda: make_batch_call([make_hex_ids(3200)] * 20),
    "a response of 2,000,000 numbers": lambda: make_text_call("a " * 5600, "?feature_maps"),
    "escapes in JSON": lambda: make_text_call("\\" * (LARGE_BODY_BYTES // 2)),
    "escapes in a form": lambda: Call(
        "/classify/image", b"image=" + b"%41" * (LARGE_BODY_BYTES // 3)
    ),
    "line breaks in a part": lambda: _make_multipart_call(
        b'--a\r\nContent-Disposition: form-data; name="text"\r\n\r\n' + b"\n" * LARGE_BODY_BYTES
    ),
}


def _measure_probe_seconds(server: Replica) -> float:
    with closing(open_connection(server)) as connection:
        start_time = time.perf_counter()
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        return time.perf_counter() - start_time


def _measure_call(server: Replica, call: Call) -> list[str]:
    """Send `call`, and sample the probe latency and the replica's RSS until it returns."""
    max_probe_seconds = 0.0
    peak_rss = 0
    with ThreadPoolExecutor(1) as pool:
        start_time = time.perf_counter()
        future = pool.submit(call.send_request, open_connection(server))
        while True:
            max_probe_seconds = max(max_probe_seconds, _measure_probe_seconds(server))
            with suppress(psutil.NoSuchProcess):  # the decoder process is killed on timeout
                rss = sum(process.memory_info().rss for process in server.list_processes())
                peak_rss = max(peak_rss, rss)
            if wait([future], timeout=0.005).done:
                break
        seconds = time.perf_counter() - start_time
    response = future.result()
    return [
        f"{response.status} {json.loads(response.body).get('code', '')}",
        f"{seconds:.2f}",
        f"{max_probe_seconds * 1000:.0f}",
        f"{peak_rss / 1e6:.0f}",
    ]


@click.command(help=__doc__)
def main() -> None:
    factories = FAST_CALL_FACTORIES | SLOW_CALL_FACTORIES
    with Replica(core=0) as server:
        rows = [[name, *_measure_call(server, factory())] for name, factory in factories.items()]
        print_table(["request", "response", "seconds", "max probe latency, ms", "peak MB"], rows)
        print("Workers started:", len(server.read_events("ready")))


if __name__ == "__main__":
    main()
