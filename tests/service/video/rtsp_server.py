"""Serves a video over RTSP on loopback, to the user `admin`. It runs on Debian's system Python.

rtsp_server.py VIDEO PORT PASSWORD [CERTIFICATE_AND_KEY]
"""

import sys

import gi

gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
from gi.repository import Gio, GLib, Gst, GstRtspServer  # noqa: E402

video, port, password, *certificates = sys.argv[1:]
Gst.init(None)
factory, permissions = GstRtspServer.RTSPMediaFactory(), GstRtspServer.RTSPPermissions()
factory.set_launch(f'( filesrc location="{video}" ! qtdemux ! rtph264pay name=pay0 pt=96 )')
for permission in ("media.factory.access", "media.factory.construct"):
    permissions.add_permission_for_role("viewer", permission, True)
factory.set_permissions(permissions)
auth, token = GstRtspServer.RTSPAuth(), GstRtspServer.RTSPToken()
token.set_string("media.factory.role", "viewer")
auth.add_basic(GstRtspServer.RTSPAuth.make_basic("admin", password), token)
for path in certificates:
    auth.set_tls_certificate(Gio.TlsCertificate.new_from_file(path))
server = GstRtspServer.RTSPServer(address="127.0.0.1", service=port)
server.set_auth(auth)
server.get_mount_points().add_factory("/stream", factory)
server.attach(None)
print("listening", flush=True)
GLib.MainLoop().run()
