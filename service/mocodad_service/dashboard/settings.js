// The settings dialog for a camera's threshold, kinds, schedule, mute and zones.

import { ACTION_TIMEOUT_MS, fetchJson, getCameraPath, getServerTimeMs, RequestError, sendRequest } from "./api.js";
import { showActionError } from "./messages.js";
import { renderScheduleEditor } from "./schedule.js";
import { formatTime, KIND_LABELS, renderCheckboxes } from "./text.js";
import { ZoneEditor } from "./zones.js";

const MS_PER_HOUR = 3_600_000;
// By the path of an invalid field, without its indices.
const FAULT_MESSAGES = {
  "schedule": "a camera can have at most 28 periods",
  "schedule.kinds": "tick at least one kind in each period",
  "schedule.days": "tick at least one day in each period",
  "zones": "a camera can have at most 16 zones",
  "zones.name": "a zone's name has a character that cannot be shown",
  "zones.corners": "a zone's edges must be numbers",
  "pinned_threshold": "the pinned threshold must be between 0.000001 and 1,000,000",
};
const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");
const errorElement = form.querySelector(".error");
const {
  sensitivity: sensitivitySlider,
  pinnedThreshold: pinnedThresholdInput,
  raisedKinds: raisedKindsFieldset,
  mute: muteSelect,
  removeCamera: removeCameraButton,
  cancel: cancelButton,
  save: saveButton,
} = form.elements;
// The open dialog's `ZoneEditor`. Each `openSettings` creates one, so it also identifies that call.
let currentZoneEditor;

dialog.onclose = () => {
  if (!dialog.open) currentZoneEditor = undefined;
};

export const isMuted = (settings) => new Date(settings.muted_until ?? 0) > getServerTimeMs();

// PATCH a camera's settings with `buildPatch(latestSettings)`. Retry on a 412, which means that they
// changed between the read and the write.
export async function saveSettings(cameraName, buildPatch) {
  const path = `${getCameraPath(cameraName)}/settings`;
  for (;;) {
    const { data: latestSettings, headers } = await sendRequest(path);
    const cameras = await fetchJson("cameras", ACTION_TIMEOUT_MS);
    if (!cameras.some((info) => info.camera === cameraName)) throw new RequestError("this camera has been removed");
    const body = buildPatch(latestSettings);
    try {
      return await sendRequest(path, { method: "PATCH", body, headers: { "if-match": headers.get("etag") } });
    } catch (error) {
      if (error.status === 412) continue;
      const fieldPath = error.faults[0]?.loc.slice(1).filter((part) => typeof part === "string").join(".");
      throw fieldPath in FAULT_MESSAGES ? new RequestError(FAULT_MESSAGES[fieldPath]) : error;
    }
  }
}

// Return `latestKinds`, except for those whose checkbox this operator has changed.
const mergeKinds = (latestKinds, originalKinds, checkedKinds) => Object.keys(KIND_LABELS).filter((kind) =>
  (originalKinds.includes(kind) === checkedKinds.includes(kind) ? latestKinds : checkedKinds).includes(kind));

export function openSettings(card, onChange) {
  const { camera: cameraName, state, settings } = card.info;
  const cameraPath = getCameraPath(cameraName);
  const changedFields = {};
  const zoneEditor = new ZoneEditor(settings, card.viewBox);
  currentZoneEditor = zoneEditor;

  form.querySelector("h2").textContent = cameraName;
  errorElement.textContent = "";
  Object.assign(saveButton, { ariaDisabled: false, textContent: "Save" });
  removeCameraButton.hidden = state === "online";
  cancelButton.onclick = () => dialog.close();

  const renderSensitivity = (sensitivity) => (form.querySelector("output").value = `${sensitivity.toFixed(2)}×`);
  sensitivitySlider.value = Math.log10(settings.sensitivity);
  renderSensitivity(settings.sensitivity);
  sensitivitySlider.oninput = () => {
    changedFields.sensitivity = +(10 ** sensitivitySlider.value).toFixed(2);
    renderSensitivity(changedFields.sensitivity);
  };

  pinnedThresholdInput.value = settings.pinned_threshold ?? "";
  pinnedThresholdInput.oninput = () => {
    changedFields.pinned_threshold = pinnedThresholdInput.value ? +pinnedThresholdInput.value : null;
  };
  let checkedKinds = settings.kinds;
  renderCheckboxes(raisedKindsFieldset, KIND_LABELS, settings.kinds, (kinds) => (checkedKinds = kinds));
  const buildSchedulePatch = renderScheduleEditor(settings.schedule);

  const [keepMuteOption] = muteSelect.options;
  keepMuteOption.hidden = !isMuted(settings);
  keepMuteOption.textContent = isMuted(settings) ? `Muted until ${formatTime(settings.muted_until)}` : "";
  muteSelect.value = isMuted(settings) ? "keep" : "0";
  muteSelect.onchange = () => {
    if (muteSelect.value === "keep") {
      delete changedFields.muted_until;
    } else {
      const muteHours = +muteSelect.value;
      changedFields.muted_until = muteHours ? new Date(getServerTimeMs() + muteHours * MS_PER_HOUR) : null;
    }
  };

  // Await a save or a removal. Another camera's dialog may be open when `pendingRequest` settles.
  async function awaitRequest(pendingRequest) {
    Object.assign(saveButton, { ariaDisabled: true, textContent: "Saving…" });
    try {
      await pendingRequest;
      if (currentZoneEditor === zoneEditor) dialog.close();
      onChange();
    } catch (error) {
      if (currentZoneEditor !== zoneEditor) return showActionError(`Your change to ${cameraName} was not saved. ${error.message}`);
      errorElement.textContent = `That was not saved. ${error.message}`;
      Object.assign(saveButton, { ariaDisabled: false, textContent: "Save" });
    }
  }
  removeCameraButton.onclick = () => {
    const isConfirmed = confirm(`Remove ${cameraName}, with its settings and zones? Its incidents stay.`);
    if (isConfirmed) awaitRequest(sendRequest(cameraPath, { method: "DELETE" }));
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (saveButton.ariaDisabled === "true") return;
    awaitRequest(saveSettings(cameraName, (latestSettings) => ({
      ...changedFields,
      kinds: mergeKinds(latestSettings.kinds, settings.kinds, checkedKinds),
      ...buildSchedulePatch(latestSettings),
      ...zoneEditor.buildPatch(latestSettings),
    })));
  };

  // Only a camera that sends images has a background, and such a camera declares its size.
  const background = card.info.width && Object.assign(new Image(), { src: `${cameraPath}/background` });
  function runRenderLoop() {
    if (currentZoneEditor !== zoneEditor) return;
    zoneEditor.drawPreview({ ...card.scene, background });
    requestAnimationFrame(runRenderLoop);
  }
  dialog.showModal();
  form.querySelector(".dialog-body").scrollTop = 0;
  runRenderLoop();
}
