"""Score detections by the CrowdHuman, CityPersons and COCO protocols, and compare NMS methods."""

from .._io.notices import Notice
from ..datasets.detections import Detections
from ..datasets.formats.candidates import write_candidates
from ..datasets.formats.results import write_results
from ..datasets.labels import Labels
from ..datasets.reading import read_detections, read_labels
from .comparing.comparison import Outcome, Setting, compare, suppress_all
from .comparing.tuning import tune
from .comparing.verdict import Difference, differences
from .metrics import evaluate

__all__ = [
    "Detections",
    "Difference",
    "Labels",
    "Notice",
    "Outcome",
    "Setting",
    "compare",
    "differences",
    "evaluate",
    "read_detections",
    "read_labels",
    "suppress_all",
    "tune",
    "write_candidates",
    "write_results",
]
