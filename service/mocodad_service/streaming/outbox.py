"""Holds one camera's incident reports until they are in the store."""

from mocodad_service.incidents.recording import IncidentReport

# This many ended incidents are retained after they are sent, in case the store loses them.
_MAX_SENT_INCIDENTS = 10


class _ReportQueue(dict[tuple[str, str, str], IncidentReport]):
    """Reports in order, keyed by the incident's ID, its kind and the change.

    Every change is kept, so the same events are published however late they are written.
    """

    def add_report(self, report: IncidentReport) -> None:
        key = report.incident.id, report.incident.kind, report.change
        if previous_report := self.get(key):
            segments = previous_report.replay_segments | report.replay_segments
            report = report._replace(replay_segments=segments)
        self[key] = report

    @property
    def incident_ids(self) -> set[str]:
        return {incident_id for incident_id, _, _ in self}

    def trim_ended(self, max_count: int) -> int:
        """Drop all but the last `max_count` ended incidents, and return the number dropped."""
        ended_ids = [incident_id for incident_id, _, change in self if change == "ended"]
        dropped_ids = set(ended_ids[:-max_count])
        for key in [key for key in self if key[0] in dropped_ids]:
            del self[key]
        return len(dropped_ids)


class Outbox:
    def __init__(self) -> None:
        self.unsent, self.sent = _ReportQueue(), _ReportQueue()

    def mark_sent(self) -> None:
        if self.unsent:
            for report in self.unsent.values():
                self.sent.add_report(report)
            self.unsent.clear()
            self.sent.trim_ended(_MAX_SENT_INCIDENTS)

    def restore_sent(self) -> bool:
        """Requeue the sent reports, for a store that lost them. Return whether there were any."""
        if not self.sent:
            return False
        for report in self.unsent.values():
            self.sent.add_report(report)
        self.unsent, self.sent = self.sent, _ReportQueue()
        return True
