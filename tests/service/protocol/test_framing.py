from hypothesis import given
from hypothesis import strategies as st
from websockets import Frame, Opcode
from websockets.frames import apply_mask

from mocodad_service.protocol.framing import FrameSplitter, encode_text_frame

LENGTHS = st.sampled_from([0, 1, 125, 126, 127, 2**16 - 1, 2**16])


@given(st.lists(LENGTHS, max_size=4), st.booleans(), st.sampled_from([1, 3, 1000, 10**6]))
def test_splitter_reads_library_frames_in_any_chunks(lengths, is_masked, chunk_size):
    payloads = [bytes([index + 1]) * length for index, length in enumerate(lengths)]
    data = b"".join(Frame(Opcode.TEXT, payload).serialize(mask=is_masked) for payload in payloads)
    splitter = FrameSplitter(2**16)
    chunks = (data[start : start + chunk_size] for start in range(0, len(data), chunk_size))
    frames = [frame for chunk in chunks for frame in splitter.split_frames(chunk)]
    assert [apply_mask(frame.payload, frame.mask or bytes(4)) for frame in frames] == payloads


@given(LENGTHS)
def test_encoded_frame_matches_library(length):
    payload = b"x" * length
    assert encode_text_frame(payload) == Frame(Opcode.TEXT, payload).serialize(mask=False)


def test_oversized_frame_is_reported_from_its_header():
    data = Frame(Opcode.TEXT, bytes(1000)).serialize(mask=True)
    assert list(FrameSplitter(999).split_frames(data[:8])) == [(data[:8], b"")]
