import asyncio
import time

from mocodad_service.incidents.recording import IncidentReport, record_reports
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.incidents import Incident, to_utc
from mocodad_service.settings import Retention
from mocodad_service.store.incidents import create_incident_id
from mocodad_service.store.repositories import open_store

CAMERA = "lobby"
INCIDENT_ID = create_incident_id(CAMERA, "0" * 18)


def make_report(change, kind):
    incident = Incident(
        id=INCIDENT_ID,
        camera=CAMERA,
        track_id="7",
        kind=kind,
        state="open",
        start_frame=0,
        peak_frame=0,
        end_frame=None,
        last_frame=25,
        start_time=to_utc(0),
        peak_time=to_utc(0),
        end_time=None,
        last_time=to_utc(1),
        peak_score=1,
        threshold=0.5,
        model="5c0f",
        muted=False,
    )
    return IncidentReport(change, incident, {}, time.monotonic())


def test_escalation_to_fall_within_one_transaction_is_indexed(redis_url):
    reports = [make_report("started", "unusual"), make_report("updated", "fall")]

    async def main():
        async with open_store(redis_url, 60, Retention(3600, 500), Metrics()) as store:
            await store.cameras.modify_camera(
                CAMERA, lambda camera: record_reports(camera, reports), [INCIDENT_ID]
            )
            return await store.incidents.list_unacknowledged_ids(CAMERA)

    assert asyncio.run(main()) == [INCIDENT_ID]
