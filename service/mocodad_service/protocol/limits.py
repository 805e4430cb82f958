"""The limits on what clients send, and the websocket close codes."""

MAX_CAMERAS = 1000
MAX_NOTE_LENGTH = 2000
MAX_NAME_LENGTH = 128
MAX_POSES_PER_FRAME = 500
MAX_POSES_PER_REQUEST = 20_000
MAX_MESSAGE_BYTES = 2**20
MAX_BODY_BYTES = 32 * 2**20
MAX_PATCH_BYTES = 2**16
MAX_IMAGE_BYTES = 2**18
MAX_IN_FLIGHT_MESSAGES = 64
# The time to live of a camera's background image, from its last upload.
BACKGROUND_TTL_SECONDS = 300

CLOSE_CODE_RESTARTING = 1012
CLOSE_CODE_OVERLOADED = 1013
CLOSE_CODE_IDLE = 4408
CLOSE_CODE_REPLACED = 4409

# A token is printable ASCII with no spaces, so that it fits in a header.
TOKEN_PATTERN = "[!-~]+"
MAX_CLOCK_SKEW_MS = 60_000
"""A stored time that is further in the future shows that the clock has been set back."""
