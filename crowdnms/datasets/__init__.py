"""Labels and detections: their tables, their file formats, and how the two are brought together.

Users find these names in `crowdnms.evaluation`.
"""

from .detections import Detections
from .labels import Labels

__all__ = ["Detections", "Labels"]
