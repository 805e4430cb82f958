"""Websocket framing (RFC 6455) for whole messages, which costs a fifth of the library's time.

Fragments, control frames and errors are left to the library.
"""

from collections.abc import Iterator
from typing import NamedTuple

_WHOLE_TEXT, _WHOLE_BINARY, _MASK_BIT = 0x81, 0x82, 0x80
_MASK_BYTES = 4
# These values of the 7-bit length say that the length follows, in this many bytes.
_EXTENDED_LENGTH_BYTES = {126: 2, 127: 8}


class RawFrame(NamedTuple):
    """A frame as it was sent. `header` ends with the masking key, if the frame has one."""

    header: bytes
    payload: bytes

    @property
    def is_whole_message(self) -> bool:
        return self.header[0] in (_WHOLE_TEXT, _WHOLE_BINARY)

    @property
    def mask(self) -> bytes:
        return self.header[-_MASK_BYTES:] if self.header[1] & _MASK_BIT else b""


class FrameSplitter:
    """Splits a byte stream into frames. One that is too long is cut short after its header."""

    def __init__(self, max_payload_bytes: int) -> None:
        self._buffer, self._max_payload_bytes = bytearray(), max_payload_bytes

    def split_frames(self, data: bytes) -> Iterator[RawFrame]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 2:
            length = buffer[1] & ~_MASK_BIT
            start = 2 + _EXTENDED_LENGTH_BYTES.get(length, 0)
            length = int.from_bytes(buffer[2:start]) if start > 2 else length
            start += _MASK_BYTES if buffer[1] & _MASK_BIT else 0
            end = start + (length if length <= self._max_payload_bytes else 0)
            if len(buffer) < end:
                return
            frame = RawFrame(bytes(buffer[:start]), bytes(buffer[start:end]))
            del buffer[:end]
            yield frame


def encode_text_frame(payload: bytes, *, is_client: bool = False) -> bytes:
    """A client's frame has a masking key of zeros, so is only for a server on this machine."""
    length, mask_bit, mask = len(payload), _MASK_BIT * is_client, bytes(_MASK_BYTES * is_client)
    if length < 126:
        return b"%c%c%s%s" % (_WHOLE_TEXT, mask_bit | length, mask, payload)
    code = 126 if length < 2**16 else 127
    extended_length = length.to_bytes(_EXTENDED_LENGTH_BYTES[code])
    return b"%c%c%s%s%s" % (_WHOLE_TEXT, mask_bit | code, extended_length, mask, payload)
