"""Label the points of a plot without overlaps. A box is an array [[left, bottom], [right, top]]."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

# Lengths in typographic points.
FONT_SIZE = 8
MARKER_RADIUS = 4
LABEL_PADDING = 1
ERROR_BAR_PADDING = 0.5
CROWDING_DISTANCE = 2
LABEL_DISTANCES = (6, 13, 22, 32, 44, 58)
# Covering an error bar costs as much as one further step of distance.
ERROR_BAR_PENALTY = 10
# Diagonals come first: the front is horizontal, and a horizontal leader line reads as a minus sign.
LABEL_DIRECTIONS = ((1, 1), (-1, 1), (1, -1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))

CANDIDATE_DISTANCES = np.repeat(LABEL_DISTANCES, len(LABEL_DIRECTIONS))
CANDIDATE_DIRECTIONS = np.tile(LABEL_DIRECTIONS, (len(LABEL_DISTANCES), 1))


def draw_point_labels(axes: Axes, labels: list[str], points: np.ndarray, intervals: np.ndarray) -> None:
    """Draw each label at the nearest free position, with a leader line if it is not beside its marker.

    `points` and the vertical `intervals` have shape (labels, 2). A label with no free position is omitted.
    """
    points_per_pixel = 72 / axes.figure.dpi

    def convert_to_points(y_values: np.ndarray) -> np.ndarray:
        return points_per_pixel * axes.transData.transform(np.column_stack([points[:, 0], y_values]))

    centers = convert_to_points(points[:, 1])
    interval_ends = np.stack([convert_to_points(y_values) for y_values in intervals.T], axis=1)
    error_bars = _pad_boxes(interval_ends, ERROR_BAR_PADDING)
    markers = _pad_boxes(centers[:, None], MARKER_RADIUS)
    lower_corner, upper_corner = points_per_pixel * axes.bbox.get_points()

    occupied = markers
    for label, point, center in zip(labels, points, centers, strict=True):
        boxes = _list_candidate_boxes(label, center)
        is_inside = ((boxes >= lower_corner) & (boxes <= upper_corner)).all(axis=(1, 2))
        is_free = is_inside & (_count_overlaps(boxes, occupied) == 0)
        if not is_free.any():
            continue
        costs = CANDIDATE_DISTANCES + ERROR_BAR_PENALTY * (_count_overlaps(boxes, error_bars) > 0)
        index = np.where(is_free, costs, np.inf).argmin()
        box = boxes[index]
        occupied = np.concatenate([occupied, box[None]])
        axes.annotate(
            label,
            xy=point,
            xytext=box.mean(axis=0) - center,
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=FONT_SIZE,
            bbox={"facecolor": "white", "linewidth": 0, "pad": 0.3},
            zorder=4,
        )
        (nearby_marker_count,) = _count_overlaps(_pad_boxes(box[None], CROWDING_DISTANCE), markers)
        if CANDIDATE_DISTANCES[index] > LABEL_DISTANCES[0] or nearby_marker_count > 1:
            line_end = axes.transData.inverted().transform(center.clip(*box) / points_per_pixel)
            axes.plot(*np.transpose([point, line_end]), color="black", linewidth=0.4)


def _list_candidate_boxes(label: str, center: np.ndarray) -> np.ndarray:
    """Return the boxes of `label` around `center`, in the order of `CANDIDATE_DISTANCES`."""
    font = FontProperties(size=FONT_SIZE)
    width, _, _ = text_to_path.get_text_width_height_descent(label, font, ismath=False)
    half_size = np.array([width, FONT_SIZE]) / 2 + LABEL_PADDING
    gaps = CANDIDATE_DISTANCES / np.linalg.norm(CANDIDATE_DIRECTIONS, axis=1)
    box_centers = center + CANDIDATE_DIRECTIONS * (half_size + gaps[:, None])
    return _pad_boxes(box_centers[:, None], half_size)


def _pad_boxes(boxes: np.ndarray, padding: float | np.ndarray) -> np.ndarray:
    """Grow `boxes` (count, 2, 2), or points (count, 1, 2), by `padding` on each side."""
    return boxes + np.array([[-1], [1]]) * padding


def _count_overlaps(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return, for each of `boxes`, how many of `other_boxes` it overlaps."""
    starts_before_end = boxes[:, None, 0] < other_boxes[:, 1]
    ends_after_start = boxes[:, None, 1] > other_boxes[:, 0]
    return (starts_before_end & ends_after_start).all(axis=2).sum(axis=1)
