"""What the commands write: no file is lost, and the terminal gets plain text."""

import io
import json
import sys
from pathlib import Path

import pytest
from commands import run, run_with_notes
from samples import write, write_samples

from crowdnms._io.notices import progress_bar
from crowdnms.cli import main

HERE = Path()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["png", "jpg", "pdf", "svg", "webp"])
def test_a_figure_is_replaced_only_when_asked(kind):
    write_samples(HERE)
    command = f"compare coco.json results.json --picture a.{kind}"
    Path(f"a.{kind}").write_text("mine")
    assert "give --overwrite" in run(command, 1)
    assert Path(f"a.{kind}").read_text() == "mine"
    run(f"{command} --overwrite")
    assert Path(f"a.{kind}").stat().st_size > 1000


def test_the_demo_remakes_only_its_own_picture():
    write(HERE, {"me.png": (9, 9), "crowdnms-demo.png": "old"})
    assert "would be overwritten" in run("demo --people 2 --out me.png", 1)
    run("demo --people 2 --methods greedy")
    assert Path("crowdnms-demo.png").read_bytes().startswith(b"\x89PNG")


def test_scenes_remakes_only_its_own_folder():
    write(HERE, {"mine/val.odgt": "mine"})
    assert "give --overwrite" in run("scenes mine --images 5", 1)
    for images in (5, 10):
        run(f"scenes new --images {images}")
        assert len(Path("new/val.odgt").read_text().splitlines()) == images // 5


def test_outputs_are_tried_before_anything_is_read():
    write(HERE, {"file": "text"})
    assert "file/a.png: cannot be written" in run("compare absent absent --plot file/a.png", 1)
    assert "too long" in run(f"compare absent absent --plot new/{'a' * 300}.png", 1)
    assert "another output" in run("compare absent absent --plot a.png --picture a.png/b.png", 1)
    assert list(HERE.iterdir()) == [Path("file")]


def test_control_characters_never_reach_the_terminal(capsys):
    name = "\x1b]0;x\x07"
    boxes = [{"tag": tag, "fbox": [5, 5, w, 9]} for tag, w in (("person", 9), (name, -1))]
    write(HERE, {"a.odgt": json.dumps({"ID": name, "gtboxes": boxes}), "a.json": []})
    notes = run_with_notes("evaluate a.odgt a.json")[1]
    with pytest.raises(SystemExit):
        main(["evaluate", "a", "b", name])
    for text in (notes, capsys.readouterr().err):
        assert ("\x1b" in text, "\\x1b]0;x" in text) == (False, True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    progress_bar("working", 3, True, file=stream).close()
    assert ("working" in stream.getvalue()) == is_terminal


def test_the_hint_for_a_missing_extra(monkeypatch):
    write_samples(HERE)
    monkeypatch.setitem(sys.modules, "hotcoco", None)
    monkeypatch.delitem(sys.modules, "crowdnms.evaluation.coco_protocol", raising=False)
    message = run("evaluate coco.json results.json --protocol coco", 1)
    assert message.endswith('this needs hotcoco; run: pip install "crowdnms[eval]"')
