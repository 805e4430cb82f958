"""Opens a video source: a file, a URL or a webcam.

A URL may contain a password or a stream key, so no message in this module quotes one.
"""

import io
import re
import shutil
import socket
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import quote, urlsplit

import av
import certifi
import httpx
from pydantic import BaseModel, SecretStr

from mocodad.errors import MocodadError
from mocodad_service.video.errors import SourceError, convert_ffmpeg_errors
from mocodad_service.video.reader import VideoReader

_OPEN_AND_READ_TIMEOUT_SECONDS = 15.0, 5.0
_URL_SCHEMES = "rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "srt"
_TLS_PORTS = {"rtsps": 322, "https": 443, "rtmps": 443}
_SCHEME_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)


class SourceOptions(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """How to open a source. `rotate` is in degrees clockwise."""

    username: str | None = None
    password: SecretStr | None = None
    ca_file: Path | None = None
    verify_tls: bool = True
    rotate: Literal[0, 90, 180, 270, -90] = 0

    @property
    def ca_path(self) -> str:
        """PyAV's FFmpeg has a path of its own built in, which most systems lack."""
        return str(self.ca_file or ssl.get_default_verify_paths().cafile or certifi.where())

    def create_tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_path)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg does not apply those rules.
        return context


_DEFAULT_OPTIONS = SourceOptions()


def get_scheme(source: str) -> str | None:
    match = _SCHEME_PATTERN.match(source)
    return match[1].lower() if match else None


def is_file(source: str) -> bool:
    return not (get_scheme(source) or source.isdecimal() or source.startswith("/dev/"))


def validate_source(source: str) -> None:
    """Raise `MocodadError` if no retry could open `source`."""
    scheme = get_scheme(source)
    if scheme and scheme not in _URL_SCHEMES:
        raise MocodadError(f"unsupported scheme {scheme}://: expected {', '.join(_URL_SCHEMES)}")
    if scheme == "srt" and not shutil.which("ffmpeg"):
        raise MocodadError("srt:// needs the program ffmpeg: on Debian, apt install ffmpeg")
    if is_file(source) and not Path(source).is_file():
        # Only a file's name is quoted. An address with a mistyped scheme may hold a secret.
        is_quotable = re.fullmatch(r"[^@=?]*\.[a-z][a-z0-9]{1,3}", source, re.IGNORECASE)
        raise MocodadError(
            f"there is no file{f' {Path(source).name}' if is_quotable else ''}: expected a video, "
            "an address such as rtsp://HOST/PATH, a webcam's number, or a TOML file of cameras"
        )


def _build_url(source: str, scheme: str, options: SourceOptions) -> str:
    """Return `source` with the credentials. For SRT, the password is the passphrase."""
    address = source.partition("://")[2]
    password = quote(options.password.get_secret_value() if options.password else "", safe="")
    if scheme == "srt":
        query = f"{'&' if '?' in address else '?'}passphrase={password}" if password else ""
        return f"srt://{address}{query}"
    if options.username is None and options.password is None:
        return f"{scheme}://{address}"
    address = re.sub(r"^[^/]*@", "", address)
    return f"{scheme}://{quote(options.username or '', safe='')}:{password}@{address}"


@contextmanager
def _open_srt(url: str) -> Iterator[IO[bytes]]:
    """Yield the stream as MPEG-TS, from the program ffmpeg, since PyAV's build has no SRT."""
    timeout_microseconds = round(1e6 * _OPEN_AND_READ_TIMEOUT_SECONDS[1])
    # The URL goes in a playlist on stdin, since any user can read a command's arguments.
    playlist = f"file '{url.replace("'", '%27')}'\noption timeout {timeout_microseconds}\n"
    command = "ffmpeg -v quiet -f concat -safe 0 -protocol_whitelist pipe,srt -i pipe:0"
    output_options = "-c copy -flush_packets 1 -f mpegts pipe:1"
    arguments, pipe = f"{command} {output_options}".split(), subprocess.PIPE
    with subprocess.Popen(arguments, bufsize=0, stdin=pipe, stdout=pipe) as process:
        try:
            assert process.stdin is not None
            assert process.stdout is not None
            with process.stdin:
                process.stdin.write(playlist.encode())
            yield process.stdout
        finally:
            process.kill()


def _raise_certificate_error(url: str, scheme: str, options: SourceOptions) -> None:
    """Repeat the TLS handshake, because FFmpeg reports any failure of it as an I/O error."""
    try:
        context, parts = options.create_tls_context(), urlsplit(url)
        address = parts.hostname, parts.port or _TLS_PORTS[scheme]
        with socket.create_connection(address, _OPEN_AND_READ_TIMEOUT_SECONDS[1]) as connection:
            context.wrap_socket(connection, server_hostname=parts.hostname).close()
    except ssl.SSLCertVerificationError as error:
        raise SourceError(
            f"the camera's TLS certificate is not trusted ({error.verify_message}): in the "
            "TOML file, set ca_file to its certificate, or verify_tls = false"
        ) from None
    except OSError, ValueError:
        return  # FFmpeg's error names this cause.


def _download_part(client: httpx.Client, url: str, *_: object) -> IO[bytes]:
    try:
        response = client.get(url)
    except httpx.HTTPError as error:
        raise SourceError(type(error).__name__) from None
    if not response.is_success:
        raise SourceError(f"HTTP status {response.status_code}")
    return io.BytesIO(response.content)


def _open_url(source: str, scheme: str, options: SourceOptions, stack: ExitStack) -> Any:
    url = _build_url(source, scheme, options)
    if scheme == "srt":
        try:
            return av.open(stack.enter_context(_open_srt(url)), "r", format="mpegts")
        except av.FFmpegError:
            raise SourceError("no SRT stream: check the address and the password") from None
    ffmpeg_options = {}
    if scheme.startswith("rtsp"):  # Over UDP, packet loss corrupts frames.
        ffmpeg_options["rtsp_transport"] = "tcp"
    if scheme in _TLS_PORTS:
        ffmpeg_options |= {"ca_file": options.ca_path, "tls_verify": str(int(options.verify_tls))}
    timeout = _OPEN_AND_READ_TIMEOUT_SECONDS
    try:
        if scheme == "https" and ".m3u8" in url.lower():
            # FFmpeg does not pass the TLS options on to a playlist's segments, so httpx gets them.
            verify = options.verify_tls and options.create_tls_context()
            client = stack.enter_context(
                httpx.Client(verify=verify, timeout=timeout[1], follow_redirects=True)
            )
            return av.open(
                url,
                "r",
                container_options={"http_persistent": "0"},
                timeout=timeout,
                io_open=partial(_download_part, client),
            )
        return av.open(url, "r", container_options=ffmpeg_options, timeout=timeout)
    except av.FFmpegError, SourceError:
        if scheme in _TLS_PORTS and options.verify_tls:
            _raise_certificate_error(url, scheme, options)
        raise


@contextmanager
def open_video(
    source: str, options: SourceOptions = _DEFAULT_OPTIONS, fps: float | None = None
) -> Iterator[VideoReader]:
    """`fps` is the frame rate of a recording that does not state one."""
    with ExitStack() as stack:
        with convert_ffmpeg_errors():
            if scheme := get_scheme(source):
                container = _open_url(source, scheme, options, stack)
            elif is_file(source):
                # FFmpeg parses a relative `09:30.mp4` as a protocol.
                container = av.open(str(Path(source).absolute()), "r")
            elif sys.platform == "darwin":
                container = av.open(
                    source, "r", "avfoundation", container_options={"framerate": "30"}
                )
            else:
                container = av.open(
                    f"/dev/video{source}" if source.isdecimal() else source, "r", "v4l2"
                )
        stack.enter_context(container)
        yield VideoReader(
            container, is_file=is_file(source), quarter_turns=-options.rotate // 90, fps=fps
        )
