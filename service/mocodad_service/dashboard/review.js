// The review dialog for the incident in the URL: acknowledgement, verdict and navigation.

import { ACTION_TIMEOUT_MS, fetchJson, sendRequest } from "./api.js";
import { findAdjacentIncident, formatDetails, formatTitle, needsAcknowledgement, updateListEntry } from "./incidents.js";
import { showActionError } from "./messages.js";
import { ReplayPlayer } from "./player.js";
import { saveSettings } from "./settings.js";
import { formatTime, getPart } from "./text.js";
import { createFallExemptZone } from "./zones.js";

const dialog = document.getElementById("replay");
const heading = dialog.querySelector("h2");
const errorElement = dialog.querySelector(".error");
const nameInput = getPart(dialog, "name");
const noteInput = getPart(dialog, "note");
const NAME_STORAGE_KEY = "mocodad-name";
const UNDOABLE_FIELDS = ["verdict", "acknowledged"];
// The `IncidentView` in the dialog. An asynchronous operation keeps a reference to the view that
// started it, and does not render if that view has been replaced.
let currentView;
// The incidents left by Next. Previous pops them, even if they do not match the filters.
const backStack = [];

const parseIncidentId = (url) => new URLSearchParams(new URL(url).hash.slice(1)).get("incident");

class IncidentView {
  // Incremented when a save begins or ends, so that a fetch that overlapped a save is discarded.
  saveVersion = 0;

  constructor(id) {
    Object.assign(this, { id, path: `incidents/${encodeURIComponent(id)}` });
  }

  get hasUnsavedNote() {
    return Boolean(this.incident) && noteInput.value !== this.shownNoteText;
  }

  showNote(note) {
    noteInput.value = note ?? "";
    Object.assign(this, { originalNote: note, shownNoteText: noteInput.value });
  }

  // Return `text` as the new note, after any note that another operator has saved meanwhile.
  async mergeNote(text) {
    const { note } = await fetchJson(`${this.path}?replay=false`, ACTION_TIMEOUT_MS);
    return [note !== this.originalNote && note, text].filter(Boolean).join(" / ") || null;
  }

  // Fetch and render the incident. The replay is requested only if it may have new frames. An ended
  // incident can still gain frames, if its camera reconnects.
  async fetchIncident() {
    const initialSaveVersion = this.saveVersion;
    const isReplayComplete = Boolean(this.replayEndTime) && this.replayEndTime === this.incident.end_time;
    const incident = await fetchJson(`${this.path}?replay=${!isReplayComplete}`, ACTION_TIMEOUT_MS);
    if (currentView !== this || this.isSaving || initialSaveVersion !== this.saveVersion) return;
    if (!isReplayComplete) this.replayEndTime = incident.end_time;
    if (incident.replay.length) {
      this.player ??= new ReplayPlayer(incident);
      this.player.loadIncident(incident);
      getPart(dialog, "joints").textContent = incident.joints.slice(0, 3)
        .map(({ joint, share }) => `${joint.replace("_", " ")} ${Math.round(100 * share)}%`).join(", ");
      getPart(dialog, "scene").hidden = incident.cause !== "scene";
      getPart(dialog, "scene").textContent = `The position, size or direction is unusual for this camera: ${Math.round(100 * incident.scene_share)}% of the score.`;
    }
    if (!this.incident) errorElement.textContent = "";
    if (!this.hasUnsavedNote) this.showNote(incident.note);
    this.incident = incident;
    updateListEntry(incident);
    this.renderDialog();
  }

  // Save `patch`, and the note if it has been edited.
  async savePatch(patch, { isUndo = false } = {}) {
    const noteText = this.hasUnsavedNote ? noteInput.value : undefined;
    const previousIncident = this.incident;
    Object.assign(this, { pendingNoteText: noteText, isSaving: true, saveVersion: this.saveVersion + 1 });
    errorElement.textContent = "";
    this.renderDialog();
    try {
      const body = noteText === undefined ? patch : { ...patch, note: await this.mergeNote(noteText) };
      const { data: savedIncident } = await sendRequest(this.path, { method: "PATCH", body });
      this.incident = { ...this.incident, ...savedIncident };
      if (currentView === this && noteInput.value === noteText) this.showNote(savedIncident.note);
      const previousValues = { verdict: previousIncident.verdict, acknowledged: Boolean(previousIncident.acknowledged_at) };
      const field = UNDOABLE_FIELDS.find((name) => name in patch);
      if (field) this.undoPatch = isUndo ? undefined : { [field]: previousValues[field] };
      updateListEntry(savedIncident);
    } catch (error) {
      if (currentView === this) {
        errorElement.textContent = `That was not saved. ${error.message}`;
      } else {
        const description = `“${formatTitle(previousIncident)}” of ${formatTime(previousIncident.start_time)}`;
        showActionError(`Your change to ${description} was not saved. ${error.message}`);
      }
    }
    Object.assign(this, { pendingNoteText: undefined, isSaving: false, saveVersion: this.saveVersion + 1 });
    if (currentView === this) this.renderDialog();
  }

  async addFallExemptZone() {
    const zone = createFallExemptZone(this.player.frames);
    this.isZoneAdded = true;
    this.renderDialog();
    try {
      await saveSettings(this.incident.camera, ({ zones }) => ({ zones: [...zones, zone] }));
    } catch (error) {
      this.isZoneAdded = false;
      const message = `The zone was not added. ${error.message}`;
      if (currentView !== this) return showActionError(message);
      errorElement.textContent = message;
      this.renderDialog();
    }
  }

  renderZoneOffer() {
    const offer = getPart(dialog, "zone-offer");
    offer.hidden = !(this.incident.kind === "fall" && this.incident.verdict === "normal" && this.player);
    offer.querySelector("span").textContent = this.isZoneAdded
      ? "Lying at this spot raises no fall now. The zone is in the camera's settings."
      : "Is this a bed or a sofa?";
    Object.assign(offer.querySelector("button"), { hidden: Boolean(this.isZoneAdded), onclick: () => this.addFallExemptZone() });
  }

  renderDialog() {
    this.renderZoneOffer();
    const { incident, undoPatch } = this;
    heading.textContent = formatTitle(incident);
    const startTimeText = `${formatTime(incident.start_time)} (${incident.start_time.slice(0, 19).replace("T", " ")} UTC)`;
    getPart(dialog, "details").textContent = [
      startTimeText,
      ...formatDetails(incident),
      incident.acknowledged_by && `acknowledged by ${incident.acknowledged_by}`,
    ].filter(Boolean).join(" · ");
    dialog.classList.remove("loading");
    const snapshotImage = getPart(dialog, "snapshot");
    const snapshotUrl = `${this.path}/snapshot?${incident.kind}`;
    snapshotImage.hidden = !incident.has_snapshot;
    if (!snapshotImage.hidden && snapshotImage.getAttribute("src") !== snapshotUrl) snapshotImage.src = snapshotUrl;
    getPart(dialog, "save-status").textContent = this.isSaving ? "Saving…" : "";

    // `disabled` would take the focus from the button. The second click of a double click is ignored.
    const configureButton = (partName, label, patch, options) => Object.assign(getPart(dialog, partName), {
      textContent: label,
      ariaDisabled: Boolean(this.isSaving || !patch),
      onclick: (event) => patch && !this.isSaving && event.detail < 2 && this.savePatch(patch(), options),
    });
    const acknowledgedAt = incident.acknowledged_at;
    const buildAcknowledgement = () => ({ acknowledged: true, acknowledged_by: nameInput.value.trim() || null });
    const acknowledgeButton = acknowledgedAt
      ? configureButton("acknowledge", `Acknowledged at ${formatTime(acknowledgedAt)}`)
      : configureButton("acknowledge", "Acknowledge", buildAcknowledgement);
    acknowledgeButton.classList.toggle("primary", needsAcknowledgement(incident));
    for (const verdict of ["normal", "abnormal"]) {
      const isSelected = incident.verdict === verdict;
      const label = `${isSelected ? "Marked" : "Mark"} as ${verdict}`;
      configureButton(verdict, label, !isSelected && (() => ({ verdict }))).ariaPressed = isSelected;
    }
    const [undoLabel, patch] = getUndoAction(incident, undoPatch);
    configureButton("undo", undoLabel, patch && (() => patch), { isUndo: true });
  }
}

// Return the undo button's label and patch. With no change of this operator's to undo, it clears one.
function getUndoAction(incident, undoPatch) {
  if (undoPatch) return ["Undo", undoPatch];
  if (incident.verdict) return ["Clear verdict", { verdict: null }];
  return incident.acknowledged_at ? ["Unacknowledge", { acknowledged: false }] : ["Undo"];
}

function saveNote() {
  if (currentView?.hasUnsavedNote && currentView.pendingNoteText !== noteInput.value) currentView.savePatch({});
}

// Show the incident `id` in the dialog, or close the dialog if `id` is null.
function setOpenIncident(id) {
  saveNote();
  currentView?.player?.stopRendering();
  const view = id ? new IncidentView(id) : undefined;
  currentView = view;
  if (!view) return dialog.close();
  heading.textContent = "Loading…";
  getPart(dialog, "details").textContent = getPart(dialog, "joints").textContent = errorElement.textContent = "";
  getPart(dialog, "scene").hidden = true;
  dialog.classList.add("loading");
  for (const button of dialog.querySelectorAll(".dialog-footer button")) Object.assign(button, { ariaDisabled: true, onclick: null });
  getPart(dialog, "snapshot").removeAttribute("src");
  if (!dialog.open) dialog.showModal();
  view.fetchIncident().catch((error) => {
    if (currentView !== view) return;
    heading.textContent = "No replay";
    errorElement.textContent = error.message;
  }).finally(() => (view.isInitialFetchSettled = true));
}

export function syncDialogWithUrl() {
  const id = parseIncidentId(location.href);
  if (id !== currentView?.id) setOpenIncident(id);
}

export async function refreshOpenIncident() {
  if (currentView?.isInitialFetchSettled) await currentView.fetchIncident();
}

async function openAdjacentIncident({ isOlder }) {
  const view = currentView;
  if (!view?.incident) return;
  try {
    let targetIncident = isOlder ? undefined : backStack.pop();
    targetIncident ??= await findAdjacentIncident(view.incident, { isOlder });
    if (currentView !== view) return;
    if (!targetIncident) {
      errorElement.textContent = `That is the ${isOlder ? "last" : "first"} in the list.`;
      return;
    }
    if (isOlder) backStack.push(view.incident);
    history.replaceState(history.state, "", `#incident=${targetIncident.id}`);
    syncDialogWithUrl();
  } catch (error) {
    errorElement.textContent = error.message;
  }
}

onhashchange = ({ oldURL, newURL }) => {
  backStack.length = 0;
  if (parseIncidentId(newURL) && !parseIncidentId(oldURL)) history.replaceState({ isOpenedFromList: true }, "");
};

// Unlike `hashchange`, this also fires for a history entry that has other filters.
onpopstate = () => {
  if (!document.querySelector("main").hidden) syncDialogWithUrl();
};

// Closing pops the history entry that opening pushed, if any. After a sign-out the URL is kept, so
// that signing in reopens the incident.
dialog.onclose = () => {
  if (dialog.open) return;
  setOpenIncident(null);
  if (!parseIncidentId(location.href) || document.querySelector("main").hidden) return;
  if (history.state?.isOpenedFromList) history.back();
  else history.replaceState(null, "", location.pathname + location.search);
};

nameInput.value = localStorage.getItem(NAME_STORAGE_KEY);
nameInput.oninput = () => localStorage.setItem(NAME_STORAGE_KEY, nameInput.value);
noteInput.onkeydown = ({ key }) => {
  if (key === "Enter") saveNote();
};
getPart(dialog, "previous").onclick = () => openAdjacentIncident({ isOlder: false });
getPart(dialog, "next").onclick = () => openAdjacentIncident({ isOlder: true });

const KEY_HANDLERS = {
  " ": () => currentView.player?.togglePlayback(),
  ArrowLeft: () => openAdjacentIncident({ isOlder: false }),
  ArrowRight: () => openAdjacentIncident({ isOlder: true }),
};
// A key goes to the focused control if that has a use for it.
onkeydown = (event) => {
  const isControlKey = event.target.matches(event.key === " " ? "button, [type=text]" : "input");
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
  if (!currentView || !KEY_HANDLERS[event.key] || isControlKey || hasModifier) return;
  event.preventDefault();
  KEY_HANDLERS[event.key]();
};
