"""Streams poses from your own tracker to a running server, and prints its incidents.

python examples/client.py [URL]
"""

import sys

from mocodad.poses.simulator import simulate
from mocodad_service.client import Camera

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
tracker = simulate(seed=1, seconds=4, people=1, abnormal=1).clip  # One person starts to run.

with Camera(url, "example", fps=25) as camera:
    for frame in tracker:
        camera.send(frame.keypoints, frame.track_ids)  # (people, 17, 3), in pixels

for reply in camera.replies():
    for incident in reply.get("incidents", ()):
        print(incident["kind"], incident["state"])
