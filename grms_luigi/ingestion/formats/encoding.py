"""Detection of a text file's encoding: Unicode is recognized here, and chardetng guesses every other encoding."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from grms_luigi.errors import InputError

_MIN_WORD_COUNT = 8  # with fewer non-ASCII words, chardetng is often wrong
_MAX_SAMPLE_BLOCKS = 64
_MAX_SAMPLE_CELLS = 500
_UTF16_PREFIX_BYTES = 400
_CELL_BOUNDARY_PATTERN = re.compile(rb'[,;"\t\r\n\x01]')
_WORD_BOUNDARY_PATTERN = re.compile(rb"[\s0-9]+")
# chardetng returns WHATWG labels, which denote supersets of Python's codecs with those names.
_CODEC_BY_LABEL = {"GBK": "gb18030", "Shift_JIS": "cp932", "EUC-KR": "cp949", "Big5": "cp950", "windows-874": "cp874"}


@dataclass(frozen=True)
class TextEncoding:
    name: str = "utf-8"
    is_uncertain: bool = False


UTF8 = TextEncoding()


class UncertainEncodingError(InputError):
    """A value depends on an encoding that was guessed from too little text."""

    def __init__(self, location: str, encoding_name: str, subject: str, example: str) -> None:
        super().__init__(
            f"{location}: the file is not UTF-8, and has too few words to detect its encoding reliably. "
            f"As {encoding_name}, {subject} reads {example[:40]!r}. "
            f"Set encoding to {encoding_name} if that is correct, or else to the correct one."
        )


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def detect_utf16(prefix: bytes) -> str | None:
    """Return the codec of UTF-16 text, which chardetng does not detect. No other text contains NUL bytes."""
    if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even_nul_count = prefix[0:_UTF16_PREFIX_BYTES:2].count(0)
    odd_nul_count = prefix[1:_UTF16_PREFIX_BYTES:2].count(0)
    if even_nul_count + odd_nul_count <= 3:
        return None
    return "utf-16-le" if odd_nul_count > even_nul_count else "utf-16-be"


def _sample_non_utf8_cells(blocks: Iterable[bytes]) -> list[bytes]:
    sample: dict[bytes, None] = {}
    non_ascii_blocks = (block for block in blocks if not block.isascii())
    for block in islice(non_ascii_blocks, _MAX_SAMPLE_BLOCKS):
        cells = [cell for cell in _CELL_BOUNDARY_PATTERN.split(block) if not cell.isascii()]
        # A few corrupt cells in UTF-8 text are reported as malformed rows, and must not change how the rest is decoded.
        if not sample and 2 * sum(map(is_utf8, cells)) >= len(cells):
            break
        sample |= dict.fromkeys(cells)
        if len(sample) >= _MAX_SAMPLE_CELLS:
            break
    return [cell for cell in sample if not is_utf8(cell)]


def detect_encoding(blocks: Iterable[bytes], label: str) -> TextEncoding:
    """Return the encoding of the first non-ASCII cells in `blocks`, which hold complete lines."""
    sample = b"\n".join(_sample_non_utf8_cells(blocks))
    if not sample:
        return UTF8
    try:
        from chardetng_py import detect
    except ModuleNotFoundError:  # it has no build for Python 3.15
        raise InputError(
            f"{label} is not UTF-8 or UTF-16, and chardetng-py, which detects other encodings, is not installed. "
            "Set encoding, such as encoding=cp1252, or save the file as UTF-8."
        ) from None
    whatwg_label = detect(sample + b"\n")
    codec = codecs.lookup(_CODEC_BY_LABEL.get(whatwg_label, whatwg_label))
    words = {word for word in _WORD_BOUNDARY_PATTERN.split(sample) if not word.isascii()}
    return TextEncoding(codec.name, is_uncertain=len(words) < _MIN_WORD_COUNT)


def is_misdecoded_utf8(text: str, encoding_name: str) -> bool:
    """Return whether `text` is UTF-8 that was decoded as `encoding_name`."""
    data = text.encode(encoding_name, "replace")
    if "\ufffd" in text or not is_utf8(data):
        return False
    is_single_byte_encoding = len(data) == len(text)
    # Two bytes of Chinese or Korean are often valid UTF-8 by chance, but several wide characters are not.
    return is_single_byte_encoding or sum(character >= "\u3000" for character in data.decode()) > 1
