"""A setting's file: one JSON object, whose keys are keywords of `postprocess`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._io.files import naming, read_text
from .._io.outputs import replacing
from .._options import METHODS, one_of, real_number
from .._postprocess import postprocess


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Raise now what `postprocess` would raise for them. The attributes may come later."""
    method = one_of("method", keywords.get("method"), METHODS)
    given: dict[str, Any] = {name: [] for name in ("boxes", "scores", *METHODS[method].attributes)}
    postprocess(**given | dict(keywords))


def read_setting(path: Path) -> dict[str, Any]:
    with naming(path):
        try:
            setting = json.loads(read_text(path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"is no JSON, as `compare --save` writes it: {error}") from None
        if not isinstance(setting, dict):
            raise ValueError("must hold one JSON object, as `compare --save` writes it")
        for name in setting.keys() & {"boxes", "scores", "nearby", "angles", "backend"}:
            raise ValueError(f"a setting cannot hold {name}")
        for name in setting.keys() & {"density", "count"}:
            real_number(name, setting[name])
        setting = {"method": "greedy", "score_threshold": 0.25} | setting  # as in postprocess
        check_keywords(setting)
    return setting


def write_setting(path: Path, setting: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(f"{json.dumps(setting, indent=2)}\n".encode())
