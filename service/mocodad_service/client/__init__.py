"""The Python client. It needs only NumPy and websockets."""

from mocodad_service.client.camera import Camera
from mocodad_service.client.link import ReplacedError

__all__ = ["Camera", "ReplacedError"]
