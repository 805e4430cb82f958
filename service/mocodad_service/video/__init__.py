"""From video to poses. It runs on the camera's side, and imports no server code."""

import os

# Both libraries report their use over the network unless these are set before their import.
os.environ.update(ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
