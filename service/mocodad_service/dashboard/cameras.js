// The grid of camera cards.

import { fetchJson } from "./api.js";
import { computeBoundingBox, drawScene, drawTimeline } from "./draw.js";
import { getUnansweredFalls } from "./falls.js";
import { isMuted, openSettings } from "./settings.js";
import { cloneTemplate, formatCount, formatTime, getPart, KIND_LABELS, renderBadge, syncChildren } from "./text.js";
import { getAllZones } from "./zones.js";

const SCORE_HISTORY_MS = 30_000;
const MAX_CAMERAS_PER_REQUEST = 64;
const ASPECT_RATIO = 16 / 9;
const EXTENT_MARGIN_FACTOR = 1.1;
const PROBLEM_LABELS = {
  black: "the picture is black",
  frozen: "the picture is frozen",
  low_fps: "too few frames a second",
  not_upright: "the picture is sideways or upside down",
};
const cardsByName = new Map();

class CameraCard {
  element = cloneTemplate("camera-template");
  poses = [];
  // One [time in milliseconds, maximum score or null] for each frame received.
  scoreHistory = [];

  constructor(onChange) {
    this.element.querySelector("button").onclick = () => openSettings(this, onChange);
  }

  get isOnlineAndVisible() {
    const { top, bottom } = this.element.getBoundingClientRect();
    return this.info.state === "online" && bottom > 0 && top < innerHeight;
  }

  // The area to draw, in camera pixels, or null if unknown. With no declared image size, it covers
  // the zones and the `extent` of all detected poses. It then has the canvas's aspect ratio, so
  // drawing a zone on the canvas does not change it.
  get viewBox() {
    const { width, height, extent, settings } = this.info;
    if (width) return [0, 0, width, height];
    const zoneCorners = getAllZones(settings).flatMap((zone) => zone.corners);
    if (!extent && !zoneCorners.length) return null;
    const paddedExtent = (extent ?? [1, 1]).map((pixels) => EXTENT_MARGIN_FACTOR * pixels);
    const [, , right, bottom] = computeBoundingBox([paddedExtent, ...zoneCorners]);
    return [0, 0, Math.max(right, bottom * ASPECT_RATIO), Math.max(bottom, right / ASPECT_RATIO)];
  }

  get scene() {
    const { threshold, settings } = this.info;
    return { viewBox: this.viewBox ?? [0, 0, 1280, 720], poses: this.poses, zones: getAllZones(settings), threshold };
  }

  // `info` is this camera's entry in the response to `GET /cameras`.
  updateInfo(info) {
    this.info = info;
    const isOnline = info.state === "online";
    this.element.querySelector("h2").textContent = info.camera;
    this.element.querySelector("button").ariaLabel = `Settings of ${info.camera}`;
    const offlineText = info.last_seen ? `No frames since ${formatTime(info.last_seen)}` : "Not connected yet";
    this.element.querySelector(".viewport p").textContent = isOnline ? "" : offlineText;
    if (!isOnline) this.poses = [];
    this.renderCard();
  }

  updateFrame({ frame: frameNumber, poses }) {
    if (frameNumber !== this.frameNumber) {
      const scores = poses.map((pose) => pose.score).filter((score) => score != null);
      this.scoreHistory.push([performance.now(), scores.length ? Math.max(...scores) : null]);
    }
    Object.assign(this, { frameNumber, poses });
    this.renderCard();
  }

  renderCard() {
    const { state, fps, settings, open_kinds: openKinds } = this.info;
    const isActive = (kind) => openKinds.includes(kind) || this.poses.some((pose) => pose.incident === kind);
    const activeKinds = Object.keys(KIND_LABELS).filter(isActive);
    const disabledKinds = Object.keys(KIND_LABELS).filter((kind) => !settings.kinds.includes(kind));
    const hasUnansweredFall = getUnansweredFalls().some((fall) => fall.camera === this.info.camera);
    if (hasUnansweredFall) renderBadge(this.element, "incident", "Fall, unanswered");
    else renderBadge(this.element, getCameraState(this.info), activeKinds.map((kind) => KIND_LABELS[kind]).join(", "));
    this.element.querySelector(".camera-details").textContent = [
      state === "online" && formatCount(this.poses.length, "person", "people"),
      fps && `${Math.round(fps)} fps`,
      formatThreshold(this.info),
      ...(state === "online" ? this.info.problems : []).map((problem) => PROBLEM_LABELS[problem]),
      disabledKinds.length && `does not raise: ${disabledKinds.join(", ")}`,
      settings.schedule.length && "on a schedule",
      isMuted(settings) && `muted until ${formatTime(settings.muted_until)}`,
    ].filter(Boolean).join(" · ");
    const historyStartMs = performance.now() - SCORE_HISTORY_MS;
    this.scoreHistory = this.scoreHistory.filter(([timeMs]) => timeMs > historyStartMs);
    drawScene(this.element.querySelector(".camera-view"), this.scene);
    const points = this.scoreHistory.map(([timeMs, score]) => [(timeMs - historyStartMs) / SCORE_HISTORY_MS, score]);
    drawTimeline(this.element.querySelector(".timeline"), points, this.info.threshold);
  }
}

function formatThreshold({ threshold, threshold_rise: riseFactor, settings }) {
  let suffix = "";
  if (settings.pinned_threshold) suffix = ", pinned";
  else if (riseFactor > 1) suffix = `, risen ${Math.round(100 * (riseFactor - 1))}%`;
  return threshold && `threshold ${threshold.toPrecision(2)}${suffix}`;
}

function getCameraState(info) {
  if (info.state !== "online") return "offline";
  if (info.open_incidents) return "incident";
  if (info.problems.length) return "impaired";
  return isMuted(info.settings) ? "muted" : "live";
}

export function renderCameras(cameras, onChange) {
  const cameraNames = cameras.map((info) => info.camera);
  for (const name of cardsByName.keys()) if (!cameraNames.includes(name)) cardsByName.delete(name);
  for (const name of cameraNames) if (!cardsByName.has(name)) cardsByName.set(name, new CameraCard(onChange));
  syncChildren(document.getElementById("cameras"), cameraNames.map((name) => cardsByName.get(name).element));
  for (const info of cameras) cardsByName.get(info.camera).updateInfo(info);

  const openKinds = Object.keys(KIND_LABELS).filter((kind) => cameras.some((info) => info.open_kinds.includes(kind)));
  const fallCount = getUnansweredFalls().length;
  const titleLabels = { ...KIND_LABELS, ...(fallCount && { fall: `(${fallCount}) Fall, unanswered` }) };
  const titleKinds = new Set(fallCount ? ["fall", ...openKinds] : openKinds);
  document.title = [...[...titleKinds].map((kind) => titleLabels[kind]), "mocodad"].join(" · ");
  const onlineCount = cameras.filter((info) => info.state === "online").length;
  document.getElementById("no-cameras").hidden = cameras.length > 0;
  document.getElementById("legend").hidden = !cameras.length;
  document.getElementById("camera-summary").textContent =
    cameras.length ? `${onlineCount} of ${formatCount(cameras.length, "camera")} online` : "";
}

export function renderDemoCommands(isTokenRequired) {
  const panel = document.getElementById("no-cameras");
  const serverUrl = new URL(".", location.href).href.replace(/\/$/, "").replaceAll("'", "%27");
  const tokenOption = isTokenRequired ? ' --token "$(mocodad token)"' : "";
  getPart(panel, "demo-command").textContent = `mocodad demo --seconds 60 --url '${serverUrl}'${tokenOption}`;
  getPart(panel, "watch-command").textContent = `mocodad watch rtsp://ADDRESS --camera lobby --url '${serverUrl}'${tokenOption}`;
  getPart(panel, "compose-command").hidden = !isTokenRequired;
}

// Fetch and draw the latest frame of each online camera whose card is in the browser's viewport.
export async function refreshLiveFrames() {
  const visibleCards = [...cardsByName].filter(([, card]) => card.isOnlineAndVisible).slice(0, MAX_CAMERAS_PER_REQUEST);
  if (!visibleCards.length) return;
  const query = new URLSearchParams(visibleCards.map(([name]) => ["camera", name]));
  const framesByName = await fetchJson(`live?${query}`);
  for (const [name, frame] of Object.entries(framesByName)) cardsByName.get(name)?.updateFrame(frame);
}
