"""An operator's changes to a camera."""

from mocodad_service.protocol.cameras import CameraSettings
from mocodad_service.protocol.errors import ApiError
from mocodad_service.store.camera_transaction import CameraTransaction
from mocodad_service.store.repositories import Store


async def update_settings(
    store: Store, name: str, changes: CameraSettings, if_match: str = "*"
) -> CameraSettings:
    """Apply the fields that are set in `changes`. The camera need not have connected yet.

    `if_match` is an `If-Match` header, which must match the stored settings' entity tag.
    """
    changed_fields = {field: getattr(changes, field) for field in changes.model_fields_set}

    def apply_changes(camera: CameraTransaction) -> CameraSettings:
        if if_match != "*" and camera.settings.etag not in if_match:
            raise ApiError("changed", "someone else has changed these settings: read them again")
        camera.set_settings(camera.settings.model_copy(update=changed_fields))
        return camera.settings

    return await store.cameras.modify_camera(name, apply_changes)


async def remove_camera(store: Store, name: str) -> None:
    def delete_if_offline(camera: CameraTransaction) -> None:
        if camera.last_report_ms:
            raise ApiError("conflict", f"camera {name!r} is online: disconnect it first")
        if not camera.is_known:
            raise ApiError("not_found", f"camera {name!r} does not exist")
        camera.delete_camera()

    await store.cameras.modify_camera(name, delete_if_offline)
