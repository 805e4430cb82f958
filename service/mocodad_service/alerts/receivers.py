"""Opens the receivers that the server's settings name. No request can add one."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib.util import find_spec

from pydantic import SecretStr

from mocodad.errors import MocodadError, prefix_errors
from mocodad_service.alerts.dispatcher import Dispatcher
from mocodad_service.alerts.events import Event, Receiver
from mocodad_service.alerts.topics import should_escalate, should_notify
from mocodad_service.metrics import Metrics
from mocodad_service.settings import Settings, decode_signing_key
from mocodad_service.store.connection import StoreUnavailableError
from mocodad_service.store.repositories import Store
from mocodad_service.tasks import run_in_background


def _create_notifiers(settings: Settings, store: Store) -> Iterator[Receiver]:
    roles: list[tuple[str, SecretStr | None, Callable[[Event], bool]]] = [
        ("notify", settings.notify_urls, partial(should_notify, settings.notify_on)),
        ("escalate", settings.escalate_urls, should_escalate),
    ]
    for role, urls, accepts_event in roles:
        if urls:
            from mocodad_service.alerts.notifier import AppriseReceiver

            for number, url in enumerate(dict.fromkeys(urls.get_secret_value().split()), 1):
                with prefix_errors(f"URL {number} of MOCODAD_{role.upper()}_URLS"):
                    yield AppriseReceiver(url, role, accepts_event, store)


@asynccontextmanager
async def open_receivers(
    settings: Settings, store: Store, metrics: Metrics
) -> AsyncIterator[list[Dispatcher]]:
    """Yield a running dispatcher for each receiver. Only the libraries in use are imported."""
    async with AsyncExitStack() as stack:
        receivers: list[Receiver] = []
        if settings.webhook_urls and settings.webhook_secret:
            from mocodad_service.alerts.webhook import WebhookReceiver

            for url in dict.fromkeys(settings.webhook_urls.get_secret_value().split()):
                webhook = WebhookReceiver(url, decode_signing_key(settings.webhook_secret))
                receivers.append(webhook)
                await stack.enter_async_context(webhook.client)
        receivers += _create_notifiers(settings, store)
        if settings.mqtt_url:
            if find_spec("aiomqtt") is None:
                raise MocodadError(
                    "MOCODAD_MQTT_URL requires aiomqtt: in a clone, pip install '.[mqtt]'"
                )
            from mocodad_service.alerts.mqtt import MqttReceiver

            url = settings.mqtt_url.get_secret_value()
            mqtt = MqttReceiver(url, settings.mqtt_prefix, store)
            await stack.enter_async_context(run_in_background(mqtt.run))
            receivers.append(mqtt)
        dispatchers = [
            Dispatcher(receiver, store, settings.site, metrics) for receiver in receivers
        ]
        for dispatcher in dispatchers:
            with suppress(StoreUnavailableError):  # It subscribes again when it gets the lease.
                await dispatcher.consumer.subscribe_group()
            await stack.enter_async_context(run_in_background(dispatcher.run))
        try:
            yield dispatchers
        finally:
            await asyncio.gather(
                *(dispatcher.sender.wait_for_requests() for dispatcher in dispatchers)
            )
