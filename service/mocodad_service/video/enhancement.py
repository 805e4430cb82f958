"""Denoises and brightens night footage, in which estimators lose people."""

import numpy as np

from mocodad_service.video.frames import Pixels, measure_contrast

# Daylight footage has less noise than this, relative to its contrast, and is left as it is.
_MAX_NOISE_FRACTION = 0.01
_MAX_GAIN = 6
_SAMPLE_SIDE_PIXELS = 128


def enhance_image(pixels: Pixels) -> Pixels:
    """Return a BGR image, enhanced if it is noisy for its contrast."""
    grey, stride = pixels[..., 1], max(len(pixels) // _SAMPLE_SIDE_PIXELS, 1)
    contrast = measure_contrast(grey[::stride, ::stride])
    if estimate_noise(grey[::stride]) <= _MAX_NOISE_FRACTION * contrast:
        return pixels
    import cv2  # Every estimator's extra installs it.

    # A bilateral filter keeps edges. With a Gaussian one, MediaPipe finds fewer people than before.
    denoised = cv2.bilateralFilter(pixels, d=7, sigmaColor=25, sigmaSpace=2)
    low, high = np.percentile(denoised[::stride, ::stride], [1, 99])
    levels = (np.arange(256) - low) * min(255 / max(high - low, 1), _MAX_GAIN)
    return np.asarray(cv2.LUT(denoised, levels.clip(0, 255).astype(np.uint8)), np.uint8)


def estimate_noise(rows: Pixels) -> float:
    """Return the noise's standard deviation, from a median of second differences, not edges."""
    differences = np.abs(np.diff(rows.astype(np.int16), n=2))
    return float(np.median(differences)) / (0.6745 * 6**0.5) if differences.size else 0
