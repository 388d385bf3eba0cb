"""The arithmetic of a design that varies several choices together."""

import numpy as np


def effects(changed: np.ndarray, areas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each change adds, by least squares, and its standard error. [runs, choices], [runs] → [choices] twice."""
    design = np.column_stack([np.ones(len(areas)), changed])
    fit, (squares,), rank, _ = np.linalg.lstsq(design, areas)
    variances = squares / (len(areas) - rank) * np.linalg.inv(design.T @ design).diagonal()
    return fit[1:], np.sqrt(variances[1:])
