// The replay of an incident: the observed motion beside the model's closest prediction.

import {
  ALARM_COLOUR, createTransform, drawPose, drawTimeline, isDetected, NORMAL_COLOUR, resetCanvas, SECONDARY_COLOUR,
  WARNING_COLOUR,
} from "./draw.js";
import { getPart } from "./text.js";

const JOINT_NAMES = ["nose", ...["eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"]
  .flatMap((name) => [`left_${name}`, `right_${name}`])];
// The poses from this many frames earlier are drawn translucent, as a motion trail.
const TRAIL_FRAME_OFFSETS = [12, 8, 4];
const SMOOTHING_RADIUS_FRAMES = 6;
const dialog = document.getElementById("replay");
const frameSlider = dialog.querySelector("input");
const timelineCanvas = dialog.querySelector(".timeline");

const sortNumbers = (values) => values.toSorted((a, b) => a - b);

// Return the `centre` and `size` of a frame's one or two poses. The outermost joint on each side is
// ignored, in case it is an outlier.
function computePoseBounds({ keypoints, other_keypoints: otherKeypoints }) {
  const detectedKeypoints = keypoints.concat(otherKeypoints ?? []).filter(isDetected);
  const sortedX = sortNumbers(detectedKeypoints.map(([x]) => x));
  const sortedY = sortNumbers(detectedKeypoints.map(([, y]) => y));
  const [left, top, right, bottom] = [sortedX[1], sortedY[1], sortedX.at(-2), sortedY.at(-2)];
  return { centre: [(left + right) / 2, (top + bottom) / 2], size: Math.max(right - left, bottom - top) };
}

export class ReplayPlayer {
  isPlaying = true;

  constructor(incident) {
    this.loadIncident(incident);
    this.playbackTime = this.frames[0].time;
    frameSlider.oninput = () => this.#seekToFrame(+frameSlider.value);
    timelineCanvas.onclick = (event) =>
      this.#seekToFrame(Math.round((frameSlider.max * event.offsetX) / timelineCanvas.clientWidth));
    getPart(dialog, "play").onclick = () => this.togglePlayback();
    const scheduleFrame = (previousTimeMs) => requestAnimationFrame((timeMs) => {
      if (this.isStopped) return;
      this.#advancePlayback((timeMs - (previousTimeMs ?? timeMs)) / 1000);
      scheduleFrame(timeMs);
    });
    scheduleFrame();
  }

  // Load `incident.replay`. `playbackTime` is kept, so this can be called again with more frames.
  loadIncident(incident) {
    Object.assign(this, { incident, frames: incident.replay, poseBounds: incident.replay.map(computePoseBounds) });
    const sizes = sortNumbers(this.poseBounds.map((bounds) => bounds.size));
    this.viewRadius = sizes[Math.floor(0.9 * (sizes.length - 1))] / 2;
    frameSlider.max = this.frames.length - 1;
  }

  togglePlayback() {
    this.isPlaying = !this.isPlaying;
  }

  stopRendering() {
    this.isStopped = true;
  }

  #seekToFrame(frameIndex) {
    Object.assign(this, { isPlaying: false, playbackTime: this.frames[frameIndex].time });
  }

  // Return the area to draw, centred on the moving average of the pose centres at `frameIndex`.
  #computeViewBox(frameIndex) {
    const startIndex = Math.max(frameIndex - SMOOTHING_RADIUS_FRAMES, 0);
    const nearbyBounds = this.poseBounds.slice(startIndex, frameIndex + SMOOTHING_RADIUS_FRAMES + 1);
    const [x, y] = [0, 1].map((axis) => nearbyBounds.reduce((sum, { centre }) => sum + centre[axis], 0) / nearbyBounds.length);
    return [x - this.viewRadius, y - this.viewRadius, x + this.viewRadius, y + this.viewRadius];
  }

  #advancePlayback(elapsedSeconds) {
    const [startTime, endTime] = [this.frames[0].time, this.frames.at(-1).time];
    if (this.isPlaying) {
      this.playbackTime = this.playbackTime > endTime + 0.5 ? startTime : this.playbackTime + elapsedSeconds;
    }
    const frameIndex = Math.max(this.frames.findLastIndex((frame) => frame.time <= this.playbackTime), 0);
    // Skip a gap over 1 s: a long incident's replay omits the frames between onset and peak.
    const nextFrameTime = this.frames[frameIndex + 1]?.time;
    if (this.isPlaying && nextFrameTime > this.playbackTime + 1) this.playbackTime = nextFrameTime;
    this.#renderFrame(frameIndex);
  }

  #renderFrame(frameIndex) {
    const {
      keypoints, other_keypoints: otherKeypoints, expected: expectedKeypoints, score, frame: frameNumber,
    } = this.frames[frameIndex];
    const { threshold, joints, start_frame: startFrame, end_frame: endFrame } = this.incident;

    const { context: observedContext, ...canvasSize } = resetCanvas(getPart(dialog, "observed"));
    const { toCanvas } = createTransform(this.#computeViewBox(frameIndex), canvasSize, 0.7);
    const trailFrames = TRAIL_FRAME_OFFSETS.map((offset) => this.frames[frameIndex - offset]).filter(Boolean);
    for (const trailFrame of trailFrames) {
      drawPose(observedContext, toCanvas, trailFrame.keypoints, { colour: SECONDARY_COLOUR, alpha: 0.13 });
    }
    if (otherKeypoints) drawPose(observedContext, toCanvas, otherKeypoints, { colour: WARNING_COLOUR, lineWidth: 4 });
    const isInIncident = frameNumber >= startFrame && frameNumber <= (endFrame ?? frameNumber);
    drawPose(observedContext, toCanvas, keypoints, { colour: isInIncident ? ALARM_COLOUR : NORMAL_COLOUR, lineWidth: 4 });
    observedContext.fillStyle = `${ALARM_COLOUR}55`;
    const highlightedJoints = score > threshold ? joints.slice(0, 3) : [];
    for (const { joint: jointName } of highlightedJoints) {
      const keypoint = keypoints[JOINT_NAMES.indexOf(jointName)];
      observedContext.beginPath();
      if (isDetected(keypoint)) observedContext.arc(...toCanvas(keypoint), 11, 0, 2 * Math.PI);
      observedContext.fill();
    }

    const { context: expectedContext } = resetCanvas(getPart(dialog, "expected"));
    drawPose(expectedContext, toCanvas, keypoints, { colour: SECONDARY_COLOUR, alpha: 0.35 });
    if (expectedKeypoints) {
      drawPose(expectedContext, toCanvas, expectedKeypoints, { colour: NORMAL_COLOUR, lineWidth: 4, maskKeypoints: keypoints });
    }

    const toTimelineX = (index) => index / Math.max(this.frames.length - 1, 1);
    const points = this.frames.map((frame, index) => [toTimelineX(index), frame.score]);
    drawTimeline(timelineCanvas, points, threshold, toTimelineX(frameIndex));
    frameSlider.value = frameIndex;
    getPart(dialog, "frame").textContent = `frame ${frameNumber}`;
    getPart(dialog, "play").textContent = this.isPlaying ? "Pause" : "Play";
  }
}
