"""Sends the alerts that a store outage would hold back, and word of the outage itself."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from mocodad_service.alerts.dispatcher import Dispatcher
from mocodad_service.alerts.events import Event
from mocodad_service.incidents.recording import IncidentReport
from mocodad_service.incidents.transitions import (
    EscalationDue,
    Observed,
    ReminderDue,
    Transition,
    apply_event,
)
from mocodad_service.protocol.incidents import Incident
from mocodad_service.settings import Settings
from mocodad_service.store.connection import StoreUnavailableError
from mocodad_service.store.events import StoredEvent, format_incident_event_id
from mocodad_service.store.repositories import Store

_POLL_INTERVAL_SECONDS = 1
# A full store fails some writes and accepts others, so it has recovered only after this long.
_MIN_RECOVERY_SECONDS = 3


class OutageMonitor:
    """Gives events straight to `dispatchers`, with the IDs that they get once they are stored.

    `list_unsaved_alerts` returns the reports that raise a fall or a fight, and are not stored yet.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        dispatchers: Sequence[Dispatcher],
        list_unsaved_alerts: Callable[[], Awaitable[list[IncidentReport]]],
    ) -> None:
        self._settings, self._store, self._dispatchers = settings, store, dispatchers
        self._list_unsaved_alerts = list_unsaved_alerts
        # By ID and kind. It is None until the alert is sent, which gives a commit time to succeed.
        self._unsaved_incidents: dict[tuple[str, str], Incident | None] = {}
        self._stored_falls: list[Incident] = []
        self._outage_start_time: float | None = None
        self._is_outage_announced = False

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            self._send_unsaved_alerts(await self._list_unsaved_alerts())
            self._announce_outage()
            if self._settings.escalate_urls:
                await self._escalate_stored_falls()

    async def _escalate_stored_falls(self) -> None:
        """Remember the falls that await escalation, and escalate them if the store cannot."""
        if not self._store.connection.is_failing:
            with suppress(StoreUnavailableError):
                self._stored_falls = await self._store.incidents.list_unescalated_falls()
            return
        timer = EscalationDue(self._settings.escalate_after, False)
        for index, fall in enumerate(self._stored_falls):
            if transition := apply_event(fall, timer, round(1000 * time.time())):
                self._stored_falls[index] = transition.incident
                self._send_transition(transition)

    def _send_unsaved_alerts(self, reports: list[IncidentReport]) -> None:
        previous_incidents, self._unsaved_incidents = self._unsaved_incidents, {}
        for report in reports:
            key, incident = (report.incident.id, report.incident.kind), None
            if key in previous_incidents:
                incident = self._send_due_events(previous_incidents[key], report)
            self._unsaved_incidents[key] = incident

    def _send_due_events(self, incident: Incident | None, report: IncidentReport) -> Incident:
        """Send the alert if `incident` is None, then any reminder and escalation that is due."""
        now_ms, settings = round(1000 * time.time()), self._settings
        if incident is None:
            opened = apply_event(None, Observed(report.incident, may_reopen=False), now_ms)
            assert opened is not None
            incident = opened.incident
            is_new_kind = report.change == "updated"
            self._send_transition(
                Transition(incident, "incident.updated", incident.kind) if is_new_kind else opened
            )
        timers: list[ReminderDue | EscalationDue] = [ReminderDue(settings.remind_every, False)]
        if settings.escalate_urls:
            timers.append(EscalationDue(settings.escalate_after, False))
        for timer in timers:
            if transition := apply_event(incident, timer, now_ms):
                incident = transition.incident
                self._send_transition(transition)
        return incident

    def _send_transition(self, transition: Transition) -> None:
        incident, event_type, suffix = transition
        if event_type:
            event_id = format_incident_event_id(incident, event_type, suffix)
            stored = StoredEvent(
                event_type, event_id, incident.camera, 1, [incident.kind], incident
            )
            self._send_event(Event.from_stored(stored, time.time(), self._settings.site))

    def _announce_outage(self) -> None:
        now, connection = time.monotonic(), self._store.connection
        if connection.is_failing or now < connection.failed_at + _MIN_RECOVERY_SECONDS:
            self._outage_start_time = self._outage_start_time or now
            has_lasted = now >= self._outage_start_time + self._settings.offline_after
            if has_lasted and connection.is_failing and not self._is_outage_announced:
                self._is_outage_announced = True
                self._send_event(
                    Event.create_server_event("store.unavailable", self._settings.site)
                )
        else:
            if self._is_outage_announced:
                self._send_event(Event.create_server_event("store.restored", self._settings.site))
            self._outage_start_time, self._is_outage_announced = None, False

    def _send_event(self, event: Event) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.submit_event(event)
