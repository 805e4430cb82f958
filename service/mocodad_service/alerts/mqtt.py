"""Publishes events, camera states and Home Assistant discovery, and receives acknowledgements."""

import asyncio
import hashlib
import logging
import ssl
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlsplit

import aiomqtt
from pydantic_core import to_json

from mocodad.incidents.incident import KINDS
from mocodad_service.alerts.events import DeliveryError, Event, Receiver
from mocodad_service.incidents.review import acknowledge_all, apply_review
from mocodad_service.protocol.incidents import Review
from mocodad_service.protocol.summaries import KIND_NOUNS
from mocodad_service.store.connection import StoreUnavailableError
from mocodad_service.store.repositories import Store

logger = logging.getLogger(__name__)

_RECONNECT_DELAY_SECONDS = 2.0
# A camera's Home Assistant entities, by subtopic: the component type and its config.
_ENTITIES: dict[str, tuple[str, dict[str, str]]] = {
    "connected": ("binary_sensor", {"name": "Connected", "device_class": "connectivity"}),
    "incident": ("binary_sensor", {"name": "Incident", "device_class": "problem"}),
    **{
        kind: ("binary_sensor", {"name": noun.capitalize(), "device_class": "problem"})
        for kind, noun in KIND_NOUNS.items()
    },
    "acknowledge": ("button", {"name": "Acknowledge", "payload_press": "all"}),
}


class MqttReceiver(Receiver):
    keeps_state = True

    def __init__(self, url: str, prefix: str, store: Store) -> None:
        self._url, self._prefix, self._store = urlsplit(url), prefix, store
        self._availability_topic = f"{prefix}/availability"
        self.name = f"mqtt://{self._url.hostname}"
        destination = f"{self._url.hostname}:{self._url.port}/{prefix}"
        self.group = f"mqtt-{_compute_digest(destination)}"
        self._client: aiomqtt.Client | None = None
        self._last_error = "not connected yet"
        self._discovered_cameras: set[str] = set()

    async def run(self) -> NoReturn:
        """Maintain the connection to the broker, and reconnect after an error."""
        while True:
            try:
                await self._run_connection()
            except aiomqtt.MqttError as error:
                if str(error) != self._last_error:
                    logger.warning(
                        "MQTT connection failed", extra={"receiver": self.name, "reason": error}
                    )
                self._last_error = str(error)
            await asyncio.sleep(_RECONNECT_DELAY_SECONDS)

    async def _run_connection(self) -> None:
        url, is_tls = self._url, self._url.scheme == "mqtts"
        async with aiomqtt.Client(
            url.hostname or "",
            url.port or (8883 if is_tls else 1883),
            username=url.username and unquote(url.username),
            password=url.password and unquote(url.password),
            tls_context=ssl.create_default_context() if is_tls else None,
            will=aiomqtt.Will(self._availability_topic, "offline", qos=1, retain=True),
            keepalive=15,
        ) as client:
            try:
                self._discovered_cameras.clear()
                await client.publish(self._availability_topic, "online", qos=1, retain=True)
                with suppress(StoreUnavailableError):
                    for camera in await self._store.cameras.list_cameras():
                        is_online = camera.state == "online"
                        await self._publish_states(
                            client, camera.camera, is_online, camera.open_kinds
                        )
                await client.subscribe(f"{self._prefix}/cameras/+/acknowledge", qos=1)
                self._client = client
                await client.subscribe(self._availability_topic, qos=1)
                async for message in client.messages:
                    if message.topic.value != self._availability_topic:
                        await self._handle_acknowledgement(message)
                    # Replicas share the topic, so a live one overwrites another's "offline".
                    elif message.payload != b"online":
                        await client.publish(self._availability_topic, "online", qos=1, retain=True)
            except asyncio.CancelledError:
                with suppress(aiomqtt.MqttError):
                    await client.publish(
                        self._availability_topic, "offline", 1, retain=True, timeout=1
                    )
                raise
            finally:
                self._client = None

    async def send(self, event: Event, accepted_targets: set[Any]) -> None:
        if (client := self._client) is None:
            raise DeliveryError(self._last_error)
        try:
            if event.camera is None:
                topic = f"{self._prefix}/{'test' if event.type == 'test' else 'event'}"
            else:
                topic = self._get_camera_topic(event.camera, "event")
                if event.type == "camera.removed":
                    await self._clear_retained_topics(client, event.camera)
                else:
                    # Other events do not show that a camera is online: a fall's reminder or
                    # acknowledgement can arrive while it is offline.
                    is_online = {"camera.online": True, "camera.offline": False}.get(event.type)
                    await self._publish_states(client, event.camera, is_online, event.open_kinds)
            if event.id not in accepted_targets:
                await client.publish(topic, event.model_dump_json(), qos=1)
        except aiomqtt.MqttError as error:
            raise DeliveryError(str(error)) from None

    async def _handle_acknowledgement(self, message: aiomqtt.Message) -> None:
        """Acknowledge the incident whose ID is the payload, or all of a camera's for `all`.

        A retained message is ignored, because it applies to earlier incidents.
        """
        camera, payload = unquote(message.topic.value.split("/")[-2]), message.payload.strip()
        if message.retain or not payload:
            return
        incident_id, log_fields = payload.decode(errors="replace"), {"receiver": self.name}
        try:
            if incident_id.lower() == "all":
                await acknowledge_all(self._store, camera)
                return
            incident = await self._store.incidents.get_incident(incident_id)
            # A broker's access rules may restrict a client to some cameras' topics.
            if incident and incident.camera == camera:
                await apply_review(self._store, incident_id, Review(acknowledged=True))
            else:
                expected = "the ID of one of this camera's incidents, or all"
                logger.warning("not acknowledged: expected %s", expected, extra=log_fields)
        except StoreUnavailableError:
            logger.warning("not acknowledged: the store is unavailable", extra=log_fields)

    def _get_camera_topic(self, camera: str, subtopic: str) -> str:
        """URL-escape `camera`, so that it is one topic level with no wildcard."""
        return f"{self._prefix}/cameras/{quote(camera, safe='')}/{subtopic}"

    def _get_device_id(self, camera: str) -> str:
        return f"mocodad_{_compute_digest(self._get_camera_topic(camera, ''))}"

    def _get_discovery_topic(self, camera: str, entity: str) -> str:
        component, _ = _ENTITIES[entity]
        return f"homeassistant/{component}/{self._get_device_id(camera)}/{entity}/config"

    async def _clear_retained_topics(self, client: aiomqtt.Client, camera: str) -> None:
        self._discovered_cameras.discard(camera)
        for entity in _ENTITIES:
            await client.publish(self._get_discovery_topic(camera, entity), b"", qos=1, retain=True)
            await client.publish(self._get_camera_topic(camera, entity), b"", qos=1, retain=True)

    async def _publish_states(
        self,
        client: aiomqtt.Client,
        camera: str,
        is_online: bool | None,
        open_kinds: Collection[str],
    ) -> None:
        """Publish a camera's states. If `is_online` is None, `connected` is left unchanged."""
        if camera not in self._discovered_cameras:
            await self._publish_discovery(client, camera)
        states = {"connected": is_online, "incident": bool(open_kinds)}
        states |= {kind: kind in open_kinds for kind in KINDS}
        for entity, is_on in states.items():
            if is_on is not None:
                topic = self._get_camera_topic(camera, entity)
                await client.publish(topic, "ON" if is_on else "OFF", qos=1, retain=True)

    async def _publish_discovery(self, client: aiomqtt.Client, camera: str) -> None:
        device_id = self._get_device_id(camera)
        for entity, (component, entity_config) in _ENTITIES.items():
            topic_field = "command_topic" if component == "button" else "state_topic"
            config = entity_config | {
                "unique_id": f"{device_id}_{entity}",
                topic_field: self._get_camera_topic(camera, entity),
                "availability_topic": self._availability_topic,
                "device": {"identifiers": [device_id], "name": camera, "manufacturer": "mocodad"},
            }
            topic = self._get_discovery_topic(camera, entity)
            await client.publish(topic, to_json(config), qos=1, retain=True)
        self._discovered_cameras.add(camera)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
