"""The checkpoint file format: a header and tensors, with a format version and a checksum."""

import hashlib
import json
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from mocodad.errors import MocodadError
from mocodad.files import write_atomically

FORMAT_VERSION = 3
_READABLE_VERSIONS = (2, FORMAT_VERSION)

# safetensors writes metadata keys in random order. Using a single key keeps the file reproducible.
_METADATA_KEY = "mocodad"


def compute_checksum(header: object, tensors: dict[str, Tensor]) -> str:
    header_json = json.dumps(header, sort_keys=True)
    digest = hashlib.sha256(header_json.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def write_checkpoint_file(path: Path, header: object, tensors: dict[str, Tensor]) -> None:
    metadata = {
        "format": FORMAT_VERSION,
        "checksum": compute_checksum(header, tensors),
        "header": header,
    }
    write_atomically(path, safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(metadata)}))


def read_checkpoint_file(path: Path) -> tuple[object, dict[str, Tensor]]:
    """Read a checkpoint's header and tensors, and verify its format version and checksum."""
    try:
        # Read, and do not memory-map: overwriting a mapped file would change the loaded model.
        content = path.read_bytes()
        tensors = safetensors.torch.load(content)
        header_size = int.from_bytes(content[:8], "little")
        safetensors_header = json.loads(content[8 : 8 + header_size])
        metadata = json.loads(safetensors_header["__metadata__"][_METADATA_KEY])
        version, header = metadata["format"], metadata.get("header")
        is_checksum_valid = metadata.get("checksum") == compute_checksum(header, tensors)
    except OSError as error:
        raise MocodadError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise MocodadError(
            f"{path} is not a mocodad checkpoint, or is truncated "
            "(convert the authors' .ckpt with `mocodad import-checkpoint`)"
        ) from None
    if version not in _READABLE_VERSIONS:
        raise MocodadError(
            f"{path} has format version {version!r}, expected "
            f"{_READABLE_VERSIONS[0]} to {FORMAT_VERSION}: upgrade mocodad"
        )
    if not is_checksum_valid:
        raise MocodadError(f"{path} is corrupt: checksum mismatch")
    return header, tensors
