"""From any model's candidates to people: what `crowdnms predict` does to each image or frame."""

import argparse
import collections
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from .._arrays import Array
from .._io.notices import notify
from .._methods import DEFAULTS
from .._options import METHODS
from .._postprocess import postprocess
from ..datasets.categories import means_people
from .predict_models import Model
from .settings import read_setting

Item = TypeVar("Item")
_CONFIDENCE, _LOWEST_CANDIDATE = 0.3, 0.001


class Found(NamedTuple):
    candidates: dict[str, Array]
    boxes: Array  # of those kept, best first
    scores: Array
    was_capped: bool


class Finder:
    """With `keeps_weak`, and with no setting, it also returns the boxes below `confidence`."""

    def __init__(self, model: Model, arguments: argparse.Namespace, keeps_weak: bool) -> None:
        self.model, self._wants_all_attributes = model, bool(arguments.candidates)
        self.noun = "people" if means_people(model.class_name or "person") else "objects"
        self._keywords = _choose_keywords(model, arguments)
        self.method = self._keywords["method"]
        own_cap = self._keywords.pop("max_detections", None)
        self._cap = own_cap if arguments.max_detections is None else arguments.max_detections

        self.confidence: float = arguments.confidence
        if arguments.confidence is None:
            is_chosen = arguments.setting or model.has_nms
            self.confidence = (self._keywords["score_threshold"] or 0) if is_chosen else _CONFIDENCE
        if arguments.setting or not keeps_weak:
            self._keywords["score_threshold"] = self.confidence

    @property
    def counted(self) -> str:
        """An exported model has a threshold of its own."""
        if not self.model.has_nms:
            return f"above {self.confidence}"
        return "above the model's threshold" + (
            f" and {self.confidence}" if self.confidence else ""
        )

    def find_in(
        self, images: Iterable[tuple[Item, Any]]
    ) -> Generator[tuple[Item, Found], None, None]:
        """For each item and its PIL image, in order. The model runs while the next are read."""
        waiting: collections.deque[tuple[Item, Future[Found]]] = collections.deque()
        threads = ThreadPoolExecutor(self.model.images_at_once)
        try:
            for item, image in images:
                waiting.append((item, threads.submit(self._find, image)))
                if len(waiting) > self.model.images_at_once:
                    oldest, found = waiting.popleft()
                    yield oldest, found.result()
            yield from ((item, found.result()) for item, found in waiting)
        finally:
            threads.shutdown(cancel_futures=True)

    def _find(self, image: Any) -> Found:
        floor, cap = min(_LOWEST_CANDIDATE, self.confidence), self._cap
        method = None if self._wants_all_attributes else self.method
        found = self.model.candidates(image, floor, method)
        boxes, scores = found["boxes"], found["scores"]
        if self.model.has_nms:
            passes = scores > (self._keywords["score_threshold"] or 0)
            boxes, scores = boxes[passes], scores[passes]
        else:
            wanted = [name for name in METHODS[self.method].attributes if name in found]
            attributes = {name: found[name] for name in wanted}
            if self.method == "noh":  # its head predicts a density of its own
                attributes["density"] = found["overlap"]
            one_more = None if cap is None else cap + 1  # shows whether the cap cuts any
            keywords: dict[str, Any] = attributes | self._keywords | {"max_detections": one_more}
            boxes, scores, _, _ = postprocess(boxes, scores, **keywords)
        return Found(found, boxes[:cap], scores[:cap], len(scores) > len(scores[:cap]))

    def notify_of_nobody(self) -> None:
        if self.model.normalize:
            notify(
                f"found no {self.noun}. If there are some, the model may want other pixels than "
                f"those of --normalize {self.model.normalize}; try unit, none and imagenet"
            )


def _choose_keywords(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """For postprocess."""
    if model.has_nms:
        for name in ("nms", "setting", "candidates"):
            if getattr(arguments, name):
                cause = f"{arguments.model} has its NMS within it"
                raise ValueError(f"{cause}; for --{name}, name the model that it was made from")
        return {"method": "greedy", "score_threshold": None}
    if arguments.setting:
        keywords = read_setting(arguments.setting)
        for name in ("multi_label", "class_agnostic", "box_format"):
            if keywords.get(name):
                raise ValueError(f"{arguments.setting}: predict takes no {name} from a setting")
        if isinstance(keywords["score_threshold"], list):
            raise ValueError(f"{arguments.setting}: predict counts one class, at one threshold")
    else:
        method = arguments.nms or ("ma" if model.has_attributes else "soft")
        keywords = {"method": method, "score_threshold": DEFAULTS[method]["score_threshold"]}
        if method == "ma" and not model.has_attributes:
            keywords |= {"density": 0, "count": 0}
    method = METHODS[keywords["method"]]
    if not model.has_attributes and (absent := [n for n in method.attributes if n not in keywords]):
        raise ValueError(
            f"{method.title} needs each box's {' and '.join(absent)}, which {arguments.model} does "
            "not give here. If it has such outputs, name them to `crowdnms export`"
        )
    return keywords
