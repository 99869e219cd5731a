"""From a file's bytes to clean text."""

import codecs
import gzip
import io
import re
import zlib
from typing import IO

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
# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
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
            raise too_large()
    return buffer.getvalue()


def too_large() -> Unreadable:
    return Unreadable(f"its content is larger than the limit of {MAX_FILE_BYTES:,} bytes: split it into several files")


def decode(data: bytes) -> str:
    """Text with Unix line ends and no invisible characters."""
    for magic, cause in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise Unreadable(cause)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise Unreadable(f"its {encoding.upper()} text is damaged or cut short") from None
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Unreadable(f"line {line} has a NUL byte: the file is damaged, or is binary but not Parquet or gzip")
    if not text.isascii():
        text = text.translate(_INVISIBLE | _WIDE_SPACES)
    # DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    return _DECORATION.sub("", text) if "\x1b" in text or "```" in text else text


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a NUL beside nearly every character.
    even, odd = data[0:200:2].count(0), data[1:200:2].count(0)
    if abs(even - odd) > len(data[:200]) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def plain_punctuation(text: str) -> str:
    """Undo what word processors do to quotes and minus signs."""
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def plain_delimiters(text: str) -> str:
    """As `plain_punctuation`, for formats in which a curly quote may be mere content of a straight-quoted cell."""
    return text if '"' in text else plain_punctuation(text)
