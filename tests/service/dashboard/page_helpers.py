"""Inspection of canvas pixels and of the accessibility of controls."""

ALARM_RGBA = [251, 113, 133, 255]
WARNING_RGBA = [251, 191, 36, 255]
NORMAL_RGBA = [94, 234, 212, 255]


def find_colour_bounds(canvas, colour):
    """Return the bounding box of the pixels of `canvas` that match `colour`, or None.

    `colour` is [red, green, blue, alpha], or [alpha] to match on opacity alone. The box is
    [left, top, right, bottom], in fractions of the canvas's size.
    """
    return canvas.evaluate(
        """(canvas, colour) => {
            const { width, height } = canvas;
            if (!width) return null;
            const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data;
            let box = null;
            for (let index = 0; index < width * height; index++) {
                const offset = 4 * index + 4 - colour.length;
                if (!colour.every((value, channel) => pixels[offset + channel] == value)) continue;
                const [x, y] = [(index % width) / width, Math.floor(index / width) / height];
                box = box ? [Math.min(box[0], x), box[1], Math.max(box[2], x), y] : [x, y, x, y];
            }
            return box;
        }""",
        colour,
    )


def find_inaccessible_controls(container):
    """Return the HTML of visible controls with no accessible name or a side under 44 pixels."""
    return container.evaluate(
        """(root) => [...root.querySelectorAll("button, input, select, summary, li > a")]
            .filter((control) => control.checkVisibility())
            .filter((control) => {
                const label = control.closest("label");
                const { width, height } = (label ?? control).getBoundingClientRect();
                const name = control.ariaLabel || (label ?? control).textContent.trim();
                return !name || Math.min(width, height) < 44;
            })
            .map((control) => control.outerHTML)"""
    )
