// The bar of unanswered falls, which no filter or scroll position hides, and its sound.

import { fetchJson } from "./api.js";
import { formatTitle } from "./incidents.js";
import { cloneTemplate, formatCount, formatTime, syncChildren } from "./text.js";

const MAX_FALLS = 1000;
const BEEP_INTERVAL_MS = 2500;
const SOUND_STORAGE_KEY = "mocodad-sound";
const bar = document.getElementById("falls");
const soundButton = document.getElementById("sound");
let falls = [];
let linksById = new Map();
let fetchedRevision, audioContext;
let lastBeepMs = -Infinity;

export const getUnansweredFalls = () => falls;

const isSoundOn = () => localStorage.getItem(SOUND_STORAGE_KEY) === "on";

function renderFallLink(fall) {
  const item = linksById.get(fall.id) ?? cloneTemplate("fall-template");
  item.firstElementChild.href = `#incident=${fall.id}`;
  item.firstElementChild.textContent = `${formatTitle(fall)} · ${formatTime(fall.start_time)}`;
  return item;
}

// `overview` is the response to `GET /incidents/overview`.
export async function refreshFalls({ unanswered: fallCount, revision }) {
  if (revision !== fetchedRevision) {
    falls = fallCount ? await fetchJson(`incidents?unanswered=true&limit=${MAX_FALLS}`) : [];
    fetchedRevision = revision;
  }
  linksById = new Map(falls.map((fall) => [fall.id, renderFallLink(fall)]));
  syncChildren(bar.querySelector("ol"), [...linksById.values()]);
  const countElement = bar.querySelector("strong");
  const countText = formatCount(fallCount, "unanswered fall");
  if (countElement.textContent !== countText) countElement.textContent = countText; // It is read aloud.
  bar.hidden = !falls.length;
}

export function clearFalls() {
  [falls, fetchedRevision, bar.hidden] = [[], undefined, true];
}

function playBeep() {
  const oscillator = new OscillatorNode(audioContext, { type: "triangle", frequency: 880 });
  oscillator.connect(audioContext.destination);
  oscillator.start();
  oscillator.stop(audioContext.currentTime + 0.4);
  lastBeepMs = performance.now();
}

export function playAlarmIfDue() {
  const isDue = falls.length && performance.now() > lastBeepMs + BEEP_INTERVAL_MS;
  if (isDue && isSoundOn() && audioContext?.state === "running") playBeep();
}

// After a page loads, a browser may play no sound until someone has clicked on it.
function renderSoundButton() {
  if (isSoundOn()) audioContext ??= Object.assign(new AudioContext(), { onstatechange: renderSoundButton });
  const isBlocked = isSoundOn() && audioContext.state !== "running";
  soundButton.ariaPressed = isSoundOn() && !isBlocked;
  soundButton.textContent = isBlocked ? "Resume sound" : `Sound ${isSoundOn() ? "on" : "off"}`;
}

// Everything outside a modal dialog is inert, so the bar moves into the dialog that is on top.
const dialogObserver = new MutationObserver(() => {
  const parent = document.querySelector("dialog[open]") ?? document.getElementById("fall-bar-slot");
  parent.append(bar);
});
for (const dialog of document.querySelectorAll("dialog")) dialogObserver.observe(dialog, { attributeFilter: ["open"] });

soundButton.onclick = () => {
  localStorage.setItem(SOUND_STORAGE_KEY, soundButton.ariaPressed === "true" ? "off" : "on");
  renderSoundButton();
  if (isSoundOn()) playBeep();
};
addEventListener("click", () => audioContext?.resume());
addEventListener("storage", renderSoundButton);
renderSoundButton();
