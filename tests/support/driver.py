"""Calls the C interface through a running engine_driver.cpp."""

import subprocess
from typing import NamedTuple

import numpy as np

from crowdnms._inputs import Columns
from crowdnms._options import BOX_FORMATS, DECAYS, METHODS, METRICS

NAMED = {"box_format": BOX_FORMATS, "decay": DECAYS, "metric": METRICS}
FOR_NONE = {"score_threshold": -np.inf, "rescue_weight": np.inf, "max_detections": 2.0**62}
OK, BAD_ARGUMENT, BAD_OPTION, BAD_VALUE, OUT_OF_MEMORY = range(5)


class Reply(NamedTuple):
    indices: np.ndarray
    scores: np.ndarray
    error: int
    bad_row: int
    message: str


class Driver(subprocess.Popen):
    def __init__(self, *command):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def suppress(self, problem, size=None, **other_columns):
        """Options that the problem does not name keep the defaults of the C interface."""
        options, method = dict(problem.options), problem.method
        names = ("boxes", "scores", *METHODS[method].attributes)
        given = dict(zip(names, problem.columns, strict=True), classes=options.pop("classes", None))
        boxes, given["angles"] = given["boxes"], options.pop("angles", None)
        self._request(False, boxes, list(METHODS).index(method), options, size)
        self._send(*Columns(**given | other_columns)[:7])
        (error, bad_row), message = self._receive(np.int64), self._receive(np.uint8)
        results = self._receive(np.int64), self._receive(boxes.dtype)
        return Reply(*results, error, bad_row, message.tobytes().decode())

    def describe(self, boxes, iou_threshold, classes):
        self._request(True, boxes, 0, {"iou_threshold": iou_threshold})
        self._send(boxes, classes)
        return self._receive(boxes.dtype), self._receive(boxes.dtype)

    def _request(self, describes, boxes, method, options, size=None):
        cap = options.get("max_detections")
        room = len(boxes) if cap is None else np.clip(cap, 0, len(boxes))
        size = len(boxes) if size is None else size
        self.stdin.write(np.int64([describes, boxes.itemsize, size, room, method, len(options)]))
        for name, value in options.items():
            self._send(np.frombuffer(f"{name}\0".encode(), np.uint8))
            value = NAMED[name].index(value) if isinstance(value, str) else value
            self.stdin.write(np.float64(FOR_NONE[name] if value is None else value))

    def _send(self, *columns):
        for column in columns:
            column = np.zeros(0) if column is None else column
            self.stdin.write(np.int64(column.size).tobytes() + column.tobytes())
        self.stdin.flush()

    def _receive(self, dtype):
        (count,) = np.frombuffer(self.stdout.read(8), np.int64)
        return np.frombuffer(self.stdout.read(count * np.dtype(dtype).itemsize), dtype)
