// The editor for a camera's zones, with pointer and keyboard input.

import { computeBoundingBox, drawScene, isDetected } from "./draw.js";
import { isEffective, isJsonEqual, mergeEdits } from "./edits.js";
import { cloneTemplate, KIND_LABELS, renderCheckboxes } from "./text.js";

const SIDE_NAMES = ["left", "top", "right", "bottom"];
// A drag that is shorter than this on either axis is ignored as accidental.
const MIN_DRAG_CSS_PIXELS = 6;
const EXEMPT_ZONE_FRAME_COUNT = 5;
// Leaves room to turn over in bed, as a fraction of the body's extent.
const EXEMPT_ZONE_MARGIN_RATIO = 0.15;
const zoneList = document.getElementById("zones");
const canvas = document.querySelector("#settings canvas");

const toCorners = ([left, top, right, bottom]) => [[left, top], [right, top], [right, bottom], [left, bottom]];

// Return all zones in a camera's settings. Each of `ignored_zones` becomes an unnamed zone that
// exempts every kind.
export const getAllZones = ({ zones, ignored_zones: ignoredZones }) => [
  ...ignoredZones.map((corners) => ({ corners, exempt: Object.keys(KIND_LABELS), name: null })),
  ...zones,
];

// Return a zone that exempts falls, around the last poses of an incident's `replay`.
export function createFallExemptZone(replay) {
  const points = replay.slice(-EXEMPT_ZONE_FRAME_COUNT).flatMap((frame) => frame.keypoints.filter(isDetected));
  const [left, top, right, bottom] = computeBoundingBox(points);
  const margin = EXEMPT_ZONE_MARGIN_RATIO * Math.max(right - left, bottom - top);
  const bounds = [left - margin, top - margin, right + margin, bottom + margin];
  return { corners: toCorners(bounds.map(Math.round)), exempt: ["fall"], name: null };
}

export class ZoneEditor {
  edits = [];

  // `viewBox` is the area to draw, fixed during editing. If it is null, the canvas is hidden.
  constructor(settings, viewBox) {
    this.viewBox = viewBox;
    zoneList.replaceChildren();
    for (const zone of getAllZones(settings)) this.#appendRow({ original: zone, edited: { ...zone } });
    canvas.hidden = !viewBox;
    document.getElementById("no-camera-view").hidden = Boolean(viewBox);
    document.getElementById("add-zone").onclick = () => {
      const [, , width, height] = viewBox ?? [0, 0, 400, 400];
      this.#addZone(toCorners([width / 4, height / 4, (3 * width) / 4, (3 * height) / 4].map(Math.round)));
    };

    let dragStart;
    // Return the dragged rectangle's corners in camera pixels, or undefined without a valid drag.
    const computeDragCorners = ({ offsetX: x, offsetY: y }) => {
      if (!dragStart) return undefined;
      const shorterSide = Math.min(Math.abs(x - dragStart[0]), Math.abs(y - dragStart[1]));
      if (shorterSide < MIN_DRAG_CSS_PIXELS) return undefined;
      const cameraPoints = [dragStart, [x, y]].map((point) => this.transform.toCamera(point).map(Math.round));
      return toCorners(computeBoundingBox(cameraPoints));
    };
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      dragStart = [event.offsetX, event.offsetY];
    };
    canvas.onpointermove = (event) => (this.draftCorners = computeDragCorners(event));
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      const corners = event.type === "pointerup" && computeDragCorners(event);
      if (corners) this.#addZone(corners);
      dragStart = this.draftCorners = undefined;
    };
  }

  #addZone(corners) {
    const row = this.#appendRow({ edited: { corners, exempt: [], name: null } });
    row.querySelector("[name=name]").focus({ preventScroll: true });
    row.scrollIntoView({ block: "nearest" });
  }

  // Add `edit` to `edits`, and return the row of inputs that is bound to it.
  #appendRow(edit) {
    const row = cloneTemplate("zone-template");
    const zone = edit.edited;
    const getField = (name) => row.querySelector(`[name=${name}]`);
    getField("name").value = zone.name ?? "";
    getField("name").oninput = () => (zone.name = getField("name").value.trim() || null);
    renderCheckboxes(getField("exempt"), KIND_LABELS, zone.exempt, (kinds) => (zone.exempt = kinds));
    // Only a rectangle's bounds can be edited. Any other polygon was set through the API.
    const boundingBox = computeBoundingBox(zone.corners);
    const isRectangle = isJsonEqual(zone.corners.toSorted(), toCorners(boundingBox).toSorted());
    getField("bounds").hidden = !isRectangle;
    SIDE_NAMES.forEach((side, index) => (getField(side).value = boundingBox[index]));
    getField("bounds").oninput = () => (zone.corners = toCorners(SIDE_NAMES.map((side) => +getField(side).value)));
    getField("remove").onclick = () => {
      delete edit.edited;
      row.remove();
      document.getElementById("add-zone").focus();
    };
    this.edits.push(edit);
    return zoneList.appendChild(row);
  }

  drawPreview(scene) {
    const draftZone = this.draftCorners && { corners: this.draftCorners, exempt: [] };
    const zones = [...this.edits.map((edit) => edit.edited), draftZone].filter(Boolean);
    if (this.viewBox) this.transform = drawScene(canvas, { ...scene, viewBox: this.viewBox, zones });
  }

  // Return the patch that applies `edits` to `latestSettings` and preserves other operators' edits.
  buildPatch(latestSettings) {
    if (!this.edits.some(isEffective)) return {};
    const latestZones = getAllZones(latestSettings);
    const ignoredZones = latestZones.slice(0, latestSettings.ignored_zones.length);
    const zones = mergeEdits(latestZones, this.edits, "zone");
    return {
      ignored_zones: zones.filter((zone) => ignoredZones.includes(zone)).map((zone) => zone.corners),
      zones: zones.filter((zone) => !ignoredZones.includes(zone)),
    };
  }
}
