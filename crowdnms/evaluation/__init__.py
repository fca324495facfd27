"""Score detections by the CrowdHuman and CityPersons protocols, and compare NMS methods."""

from .comparison import Outcome, Setting, compare, suppress_all
from .data import Detections, Labels
from .files import read_detections, read_labels, write_candidates, write_results
from .metrics import evaluate
from .tuning import tune

__all__ = [
    "Detections",
    "Labels",
    "Outcome",
    "Setting",
    "compare",
    "evaluate",
    "read_detections",
    "read_labels",
    "suppress_all",
    "tune",
    "write_candidates",
    "write_results",
]
