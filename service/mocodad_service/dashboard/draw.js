// Canvas rendering of skeletons, zones and score timelines.

import { KIND_LABELS } from "./text.js";

// Pairs of COCO joint indices.
const BONES = [
  [0, 1], [0, 2], [1, 3], [2, 4], [5, 6], [5, 11], [6, 12], [11, 12],
  [5, 7], [7, 9], [6, 8], [8, 10], [11, 13], [13, 15], [12, 14], [14, 16],
];
const [NOSE, LEFT_SHOULDER, RIGHT_SHOULDER] = [0, 5, 6];

const getCssVariable = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
export const NORMAL_COLOUR = getCssVariable("--normal-colour");
export const WARNING_COLOUR = getCssVariable("--warning-colour");
export const ALARM_COLOUR = getCssVariable("--alarm-colour");
export const SECONDARY_COLOUR = getCssVariable("--secondary-colour");

// Return a pose's colour, as in the legend. A score above `threshold` is expected in an exempt
// zone, so it gets no warning colour if `isExempt`.
function getPoseColour({ score, incident }, threshold, isExempt) {
  if (incident) return ALARM_COLOUR;
  if (score == null || threshold == null) return SECONDARY_COLOUR;
  return score > threshold && !isExempt ? WARNING_COLOUR : NORMAL_COLOUR;
}

// `keypoint` is [x, y, confidence].
export const isDetected = (keypoint) => keypoint[2] > 0;

// Clear `canvas`, and return its `context`, `width` and `height`, all in CSS pixels.
export function resetCanvas(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { lineCap: "round", lineJoin: "round", font: "11px system-ui, sans-serif" });
  return { context, width, height };
}

// Return the bounding box of `points` as [left, top, right, bottom].
export function computeBoundingBox(points, initialBox = [Infinity, Infinity, -Infinity, -Infinity]) {
  return points.reduce(
    ([left, top, right, bottom], [x, y]) => [Math.min(left, x), Math.min(top, y), Math.max(right, x), Math.max(bottom, y)],
    initialBox,
  );
}

// Return functions that convert camera pixels to canvas pixels and back. The view box is centred on
// the canvas, and scaled to `fillRatio` of the largest size that fits.
export function createTransform([left, top, right, bottom], { width, height }, fillRatio = 1) {
  const scale = fillRatio * Math.min(width / (right - left || 1), height / (bottom - top || 1));
  const offsetX = (width - scale * (left + right)) / 2;
  const offsetY = (height - scale * (top + bottom)) / 2;
  return {
    toCanvas: ([x, y]) => [offsetX + scale * x, offsetY + scale * y],
    toCamera: ([x, y]) => [(x - offsetX) / scale, (y - offsetY) / scale],
  };
}

// Draw the skeleton of `keypoints`, omitting the joints that are not detected in `maskKeypoints`.
export function drawPose(context, toCanvas, keypoints, { colour, lineWidth = 2, alpha = 1, maskKeypoints = keypoints }) {
  const areAllDetected = (jointIndices) => jointIndices.every((index) => isDetected(maskKeypoints[index]));
  context.save();
  Object.assign(context, { strokeStyle: colour, lineWidth, globalAlpha: alpha });
  context.beginPath();
  for (const [startIndex, endIndex] of BONES.filter(areAllDetected)) {
    context.moveTo(...toCanvas(keypoints[startIndex]));
    context.lineTo(...toCanvas(keypoints[endIndex]));
  }
  if (areAllDetected([NOSE, LEFT_SHOULDER, RIGHT_SHOULDER])) {
    const neck = [0, 1].map((axis) => (keypoints[LEFT_SHOULDER][axis] + keypoints[RIGHT_SHOULDER][axis]) / 2);
    context.moveTo(...toCanvas(keypoints[NOSE]));
    context.lineTo(...toCanvas(neck));
  }
  context.stroke();
  context.restore();
}

// Draw a camera's `background`, `zones` and `poses`. Return the transform from `createTransform`.
export function drawScene(canvas, { viewBox, poses, zones, threshold, background }) {
  const { context, ...canvasSize } = resetCanvas(canvas);
  const transform = createTransform(viewBox, canvasSize);
  const exemptZonePaths = [];
  if (background?.naturalWidth) {
    const [left, top] = transform.toCanvas(viewBox.slice(0, 2));
    const [right, bottom] = transform.toCanvas(viewBox.slice(2));
    context.globalAlpha = 0.6;
    context.drawImage(background, left, top, right - left, bottom - top);
    context.globalAlpha = 1;
  }
  for (const { corners, exempt, name } of zones) {
    const path = new Path2D();
    for (const corner of corners) path.lineTo(...transform.toCanvas(corner));
    if (exempt.length) exemptZonePaths.push(path);
    context.fillStyle = `${SECONDARY_COLOUR}26`;
    context.fill(path, "evenodd");
    if (background?.naturalWidth) {
      path.closePath();
      context.strokeStyle = NORMAL_COLOUR;
      context.stroke(path);
    }
    const [left, top] = computeBoundingBox(corners.map(transform.toCanvas));
    const label = [name, exempt.length && `fine: ${exempt.join(", ")}`].filter(Boolean).join(" · ");
    context.fillStyle = SECONDARY_COLOUR;
    context.fillText(label, left + 4, top + 13);
  }
  for (const pose of poses) {
    const points = pose.keypoints.filter(isDetected).map(transform.toCanvas);
    const lowestPoint = points.reduce((lowest, point) => (point[1] > lowest[1] ? point : lowest));
    // `isPointInPath` takes device pixels.
    const lowestDevicePoint = lowestPoint.map((coordinate) => coordinate * devicePixelRatio);
    const isExempt = exemptZonePaths.some((path) => context.isPointInPath(path, ...lowestDevicePoint, "evenodd"));
    const colour = getPoseColour(pose, threshold, isExempt);
    drawPose(context, transform.toCanvas, pose.keypoints, { colour });
    const [left, top, right, bottom] = computeBoundingBox(points);
    Object.assign(context, { fillStyle: colour, strokeStyle: colour, textAlign: "center" });
    if (pose.incident) context.strokeRect(left - 5, top - 5, right - left + 10, bottom - top + 10);
    context.font = `${pose.incident ? "bold 14" : 11}px system-ui, sans-serif`;
    context.fillText(KIND_LABELS[pose.incident] ?? pose.track_id.slice(0, 12), (left + right) / 2, Math.max(top - 9, 14));
  }
  return transform;
}

// Plot `points`, each [x, score or null], with `threshold` at 40% of the height. `x` and the
// optional `markerX` are fractions of the width.
export function drawTimeline(canvas, points, threshold, markerX) {
  const { context, width, height } = resetCanvas(canvas);
  const referenceScore = threshold ?? Math.max(1e-6, ...points.map(([, score]) => score ?? 0));
  const computeY = (score) => height - 2 - (height - 6) * (score / (score + 1.5 * referenceScore));
  const gradient = context.createLinearGradient(0, computeY(referenceScore) - 1, 0, computeY(referenceScore) + 1);
  gradient.addColorStop(0, threshold == null ? SECONDARY_COLOUR : WARNING_COLOUR);
  gradient.addColorStop(1, threshold == null ? SECONDARY_COLOUR : NORMAL_COLOUR);

  context.beginPath();
  points.forEach(([x, score], index) => {
    if (score == null) return;
    const [previousX, previousScore] = points[index - 1] ?? [];
    const isContinuous = previousScore != null && x - previousX < 0.1;
    if (isContinuous) context.lineTo(x * width, computeY(score));
    else context.moveTo(x * width, computeY(score));
  });
  Object.assign(context, { strokeStyle: gradient, lineWidth: 1.5 });
  context.stroke();

  Object.assign(context, { strokeStyle: `${SECONDARY_COLOUR}99`, fillStyle: SECONDARY_COLOUR, lineWidth: 1 });
  if (markerX != null) context.fillRect(markerX * (width - 1), 0, 1, height);
  if (threshold != null) {
    context.setLineDash([3, 5]);
    context.beginPath();
    context.moveTo(0, computeY(threshold));
    context.lineTo(width, computeY(threshold));
    context.stroke();
  }
}
