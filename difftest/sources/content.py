"""From a file's bytes to clean text."""

import gzip
import io
import math
import re
import zlib
from typing import IO

from charset_normalizer import from_bytes

from difftest.sources.entries import Unreadable

MAX_FILE_BYTES = 256 * 2**20  # the whole dataset has 2.3 MB
PARQUET_MAGIC = b"PAR1"

_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "it is a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is a spreadsheet: save it as CSV",
    b"\xfd7zXZ\x00": "it is compressed with xz: unpack it, or use gzip",
    b"BZh9": "it is compressed with bzip2: unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd: unpack it, or use gzip",
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the file itself with 'git lfs pull'",
}
# Each candidate, and its codec. Latin-1 stands for Windows-1252 with one of the five bytes that it leaves undefined.
_ENCODINGS = {name: name for name in ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252")}
_ENCODINGS["latin_1"] = "cp1252"
# What copying from a terminal or from Markdown adds: colour codes and code fences.
_DECORATION = re.compile(r"\x1b\[[\d;]*+[mK]|^```\w*+ *+$", re.MULTILINE)
_INVISIBLE = dict.fromkeys([0xFEFF, 0x200B, 0x200C, 0x200D, 0x200E, 0x200F, 0x2060, 0xAD])
_WIDE_SPACES = dict.fromkeys([0xA0, 0x2009, 0x202F, 0x3000], " ")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201a\u201c\u201d\u201e\u2212\u2013\u2010\u2011", "'''\"\"\"----")


def read_bytes(stream: IO[bytes]) -> bytes:
    """The stream's content, unpacked if it is gzip."""
    data = _bounded(stream)
    if not data.startswith(_GZIP_MAGIC):
        return data
    try:
        return _bounded(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(f"the gzip data is damaged or cut short ({error})") from None


def _bounded(stream: IO[bytes] | gzip.GzipFile) -> bytes:
    buffer = io.BytesIO()
    while chunk := stream.read(2**20):
        buffer.write(chunk)
        if buffer.tell() > MAX_FILE_BYTES:
            raise TooLarge(buffer.getvalue())
    return buffer.getvalue()


class TooLarge(Unreadable):
    def __init__(self, start: bytes = b"") -> None:
        super().__init__(
            f"its content is larger than the limit of {MAX_FILE_BYTES:,} bytes: split it into several files"
        )
        self.start = start


def decode(data: bytes) -> str:
    """Text with Unix line ends and no invisible characters."""
    for magic, cause in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise Unreadable(cause)
    # Traces are mostly punctuation and in no language, so only the ranking of the encodings counts, and no threshold.
    readings = from_bytes(
        data, cp_isolation=[*_ENCODINGS], preemptive_behaviour=False, threshold=math.inf, language_threshold=math.inf
    )
    # Its ranking alone would take a few odd names in valid UTF-8 for Windows-1252.
    best = min(readings, key=lambda each: "utf_8" not in each.could_be_from_charset or "\0" in str(each))
    text = data.decode(_ENCODINGS[best.encoding], errors="replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Unreadable(
            f"line {line} has a NUL byte: it is binary but not Parquet or gzip, or its UTF-8 or UTF-16 text is damaged"
        )
    if not text.isascii():
        text = text.translate(_INVISIBLE | _WIDE_SPACES)
        # This is a byte order mark in a file that was continued in Windows-1252.
        text = text.removeprefix("\xef\xbb\xbf")
    # DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    return _DECORATION.sub("", text) if "\x1b" in text or "```" in text else text


def plain_punctuation(text: str) -> str:
    """Undo what word processors do to quotes and minus signs."""
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def plain_delimiters(text: str) -> str:
    """As `plain_punctuation`, for formats in which a curly quote may be mere content of a straight-quoted cell."""
    return text if '"' in text else plain_punctuation(text)
