"""Sends notifications through any service that Apprise supports, such as ntfy or e-mail."""

import asyncio
import copy
import hashlib
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, NotifyType
from apprise.attachment.memory import AttachMemory
from apprise.conversion import text_to_markdown
from apprise.plugins.base import _delivery_tracker
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.mattermost import NotifyMattermost
from apprise.plugins.nextcloudtalk import NotifyNextcloudTalk
from apprise.plugins.ntfy import NotifyNtfy, NtfyPriority
from apprise.plugins.zulip import NotifyZulip

from mocodad.errors import MocodadError
from mocodad_service.alerts.events import DeliveryError, Event, Receiver
from mocodad_service.alerts.motion_image import draw_motion
from mocodad_service.alerts.topics import format_title
from mocodad_service.protocol.incidents import Incident, ReplayFrame
from mocodad_service.store.connection import StoreUnavailableError
from mocodad_service.store.repositories import Store
from mocodad_service.tasks import run_in_daemon_thread

# Apprise's log messages can quote a URL, which holds a password.
logging.getLogger("apprise").propagate = False
logging.getLogger("apprise").setLevel(logging.DEBUG)  # SMTP statuses have this level.

# A snapshot arrives shortly after its incident's event.
_SNAPSHOT_POLL_SECONDS = 0.1
_MAX_SNAPSHOT_POLLS = 20
# With a timeout of its own, Apprise would send in a thread pool that all receivers share.
_ASSET = AppriseAsset(
    app_id="mocodad", app_desc="mocodad", image_url_mask="", image_url_logo="", service_timeout=0
)
# Long, because a service that answers after the timeout shows a copy for each attempt.
_READ_TIMEOUT_SECONDS = 60
# Apprise reports a status only in its log: `error=` and HTTP's, or SMTP's with its text.
_REJECTED_PATTERN = re.compile(r"error=4(00|13|22)")
_RECIPIENT_REFUSED_PATTERN = re.compile(r"error=4(?!08|29)|\(5\d\d, b")
_RATE_LIMITED_PATTERN = re.compile(r"error=429")
_RATE_LIMIT_PAUSE_SECONDS = 5
# These render Markdown and mentions in what Apprise regards as plain text.
_MARKDOWN_SERVICES = NotifyDiscord, NotifyMattermost, NotifyNextcloudTalk, NotifyZulip


class AppriseReceiver(Receiver):
    """Sends the events that `accepts_event` selects. `role` separates two uses of one URL."""

    is_for_people = True
    timeout_seconds = 3 * _READ_TIMEOUT_SECONDS  # A URL may have several recipients.

    def __init__(
        self, url: str, role: str, accepts_event: Callable[[Event], bool], store: Store
    ) -> None:
        if (service := Apprise.instantiate(url, _ASSET)) is None:
            raise MocodadError("not a valid Apprise URL: see https://appriseit.com/services/")
        if service.socket_read_timeout == type(service).socket_read_timeout:  # No `rto` in the URL.
            service.socket_read_timeout = _READ_TIMEOUT_SECONDS
        if isinstance(service, _MARKDOWN_SERVICES):
            service.notify_format = NotifyFormat.MARKDOWN
        self._service, self._accepts_event, self._store = service, accepts_event, store
        digest = hashlib.sha256(url.encode()).hexdigest()
        self.name, self.group = f"{url.partition(':')[0]}#{digest[:4]}", f"{role}-{digest[:16]}"

    def accepts_event(self, event: Event) -> bool:
        return self._accepts_event(event)

    async def send(self, event: Event, accepted_targets: set[Any]) -> None:
        attachments = []
        if event.incident and event.needs_response and not self._store.connection.is_failing:
            with suppress(StoreUnavailableError):
                if stored := await self._store.incidents.get_with_replay(event.incident.id):
                    incident, replay = stored
                    if not (event.is_first_alert or incident.needs_response):
                        return  # An operator responded while this event was queued.
                    attachments = await self._build_attachments(incident, replay)
        await run_in_daemon_thread(partial(self._notify, event, attachments, accepted_targets))

    async def _build_attachments(
        self, incident: Incident, replay: list[ReplayFrame]
    ) -> list[AttachMemory]:
        attachments = []
        if snapshot_jpeg := await self._wait_for_snapshot(incident):
            attachments.append(AttachMemory(snapshot_jpeg, "snapshot.jpg", "image/jpeg"))
        # ntfy would send a second attachment as a second message.
        if replay and not (attachments and isinstance(self._service, NotifyNtfy)):
            motion_png = await asyncio.to_thread(draw_motion, incident, replay)
            attachments.append(AttachMemory(motion_png, "motion.png", "image/png"))
        return attachments

    async def _wait_for_snapshot(self, incident: Incident) -> bytes | None:
        """Return the snapshot of the incident's current kind. Wait briefly if one is expected."""
        is_expected = await self._store.cameras.has_background(incident.camera)
        for _ in range(_MAX_SNAPSHOT_POLLS):
            snapshot = await self._store.incidents.get_snapshot(incident.id, incident.kind)
            if snapshot or not is_expected:
                break
            await asyncio.sleep(_SNAPSHOT_POLL_SECONDS)
        return snapshot

    def _notify(
        self, event: Event, attachments: list[AttachMemory], accepted_targets: set[Any]
    ) -> None:
        """Send to each recipient that is not in `accepted_targets`. This blocks."""
        # Apprise skips and adds to these, but by itself keeps them only within one call.
        _delivery_tracker.set(accepted_targets)
        service, start_time = _configure_service(self._service, event), time.monotonic()
        title, body, body_format = _format_message(service, event)
        result = Apprise(service).notify(
            body,
            title,
            NotifyType.FAILURE if event.needs_response else NotifyType.WARNING,
            body_format,
            attach=attachments or None,
            log_level=logging.DEBUG,
        )
        if result:
            return None
        logs = list(result.logs())
        reasons = [log.message for log in logs if log.level not in ("DEBUG", "INFO")]
        reasons = reasons or ["no response"]
        reasons += [log.message for log in logs if log.message.startswith("Socket Exception")]
        if any(map(_RATE_LIMITED_PATTERN.search, reasons)):
            raise DeliveryError(reasons[0], retry_after_seconds=_RATE_LIMIT_PAUSE_SECONDS)
        # A service that does not answer may have shown the message, so its retries are bounded too.
        is_unanswered = time.monotonic() - start_time >= service.socket_read_timeout
        if attachments and not is_unanswered:  # Some servers reject attachments.
            return self._notify(event, [], accepted_targets)
        pattern = _RECIPIENT_REFUSED_PATTERN if accepted_targets else _REJECTED_PATTERN
        is_rejection = is_unanswered or any(map(pattern.search, reasons))
        raise DeliveryError(reasons[0], is_rejection=is_rejection)


def _configure_service(service: NotifyBase, event: Event) -> NotifyBase:
    """Give an ntfy message the event's link and priority, unless the URL sets them."""
    if isinstance(service, NotifyNtfy):
        service = copy.copy(service)
        service.click = service.click or event.link
        if event.is_urgent and service.priority == NtfyPriority.NORMAL:
            service.priority = NtfyPriority.MAX
    return service


def _format_message(service: NotifyBase, event: Event) -> tuple[str, str, NotifyFormat]:
    """Return the title, the body and its format, in which users' names are never markup."""
    service_format, title = service.resolve_format(NotifyFormat.TEXT), format_title(event)
    if service_format == NotifyFormat.TEXT:  # Apprise escapes bodies, but not all titles.
        title += f": {event.camera or 'mocodad'}"
    if service_format != NotifyFormat.MARKDOWN:
        return title, f"{event.summary}\n{event.link}", NotifyFormat.TEXT
    # A zero-width space prevents a mention, for which Markdown has no escape.
    summary = text_to_markdown(event.summary).replace("@", "@\u200b")
    return title, f"{summary}\n{event.link}", NotifyFormat.MARKDOWN
