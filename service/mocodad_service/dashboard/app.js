// The entry point: polls the server, and renders the sign-in state and the connection status.

import { fetchJson, sendRequest, startBackgroundPolling, startPolling } from "./api.js";
import { refreshLiveFrames, renderCameras, renderDemoCommands } from "./cameras.js";
import { clearFalls, playAlarmIfDue, refreshFalls } from "./falls.js";
import { refreshIncidents } from "./incidents.js";
import { showActionError, showStatusError } from "./messages.js";
import { refreshOpenIncident, syncDialogWithUrl } from "./review.js";
import { renderTimezone } from "./schedule.js";

const REFRESH_INTERVAL_MS = 1000;
const FRAME_INTERVAL_MS = 80;
const SIGN_OUT_TIMEOUT_MS = 5000;

const mainElement = document.querySelector("main");
const signInForm = document.getElementById("sign-in");
const signOutButton = document.getElementById("sign-out");

function renderLiveStatus(isLive, errorMessage = "") {
  mainElement.classList.toggle("stale", !isLive);
  showStatusError(errorMessage);
}

// A store that is out of memory still serves this page's reads, so only `readyz` reports it.
async function refreshReadiness() {
  const { status, store } = await fetchJson("readyz");
  if (store !== "ok") {
    renderLiveStatus(false, "The store is unavailable: new incidents are not listed here, and only falls and fights send alerts. Check its disk and memory.");
  } else if (status === "model_unavailable") {
    renderLiveStatus(true, "The model is being restarted: unusual motion is not detected.");
  } else {
    renderLiveStatus(true);
  }
}

function showSignInForm() {
  mainElement.hidden = signOutButton.hidden = true;
  signInForm.hidden = false;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  document.getElementById("camera-summary").textContent = "";
  document.title = "Sign in · mocodad";
  clearFalls();
  renderLiveStatus(true);
  showActionError("");
}

async function showDashboard() {
  const { guarded: isTokenRequired, timezone } = await fetchJson("session");
  signOutButton.hidden = !isTokenRequired;
  mainElement.hidden = false;
  signInForm.hidden = true;
  renderDemoCommands(isTokenRequired);
  renderTimezone(timezone);
  syncDialogWithUrl();
}

async function refreshPage() {
  try {
    const [cameras, overview] = await Promise.all([fetchJson("cameras"), fetchJson("incidents/overview")]);
    if (mainElement.hidden) await showDashboard();
    await refreshFalls(overview);
    renderCameras(cameras, refreshPage);
    await Promise.all([refreshIncidents(cameras, overview), refreshReadiness()]);
  } catch (error) {
    if (error.status === 401) showSignInForm();
    else {
      renderLiveStatus(false, `This page is not live. ${error.message} Retrying…`);
      document.title = `Not live · ${document.title.replace(/^Not live · /, "")}`;
    }
  }
  playAlarmIfDue();
}

// Call `refreshCallback` only while the page is signed in and live. Its errors are ignored, because
// `refreshPage` reports server failures.
async function refreshIfLive(refreshCallback) {
  if (mainElement.hidden || mainElement.classList.contains("stale")) return;
  await refreshCallback().catch(() => {});
}

signInForm.onsubmit = async (event) => {
  event.preventDefault();
  const errorElement = signInForm.querySelector(".error");
  try {
    const authorization = `Bearer ${signInForm.elements.token.value.trim()}`;
    await sendRequest("session", { method: "POST", headers: { authorization } });
    signInForm.reset();
    errorElement.textContent = "";
    await refreshPage();
  } catch (error) {
    errorElement.textContent = error.status === 401 ? "That is not the server's token." : error.message;
  }
};

signOutButton.onclick = async () => {
  try {
    await sendRequest("session", { method: "DELETE", timeoutMs: SIGN_OUT_TIMEOUT_MS });
    showSignInForm();
  } catch (error) {
    if (error.status === 401) showSignInForm();
    else showActionError(`Signing out failed, so you are still signed in. ${error.message}`);
  }
};

startBackgroundPolling(() => signInForm.hidden && refreshPage());
startPolling(REFRESH_INTERVAL_MS, () => refreshIfLive(refreshOpenIncident));
startPolling(FRAME_INTERVAL_MS, () => refreshIfLive(refreshLiveFrames));
