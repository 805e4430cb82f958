"""Logging: one line of JSON for each record, or plain text on a terminal. Poses are not logged."""

import json
import logging
import sys
from datetime import UTC, datetime

_STANDARD_FIELDS = {*logging.makeLogRecord({}).__dict__, "message", "color_message", "websocket"}


class _LogFormatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        base_fields = {
            "time": timestamp,
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        extra_fields = {
            name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS
        }
        if record.exc_info:
            extra_fields["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(base_fields | extra_fields, default=str)
        pairs = [f"{name}={value}" for name, value in extra_fields.items()]
        return " ".join([*base_fields.values(), *pairs])


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter(as_json=not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler])
    logging.getLogger(__package__).setLevel(logging.INFO)
