"""One tiny data set in every file format: two people, an ignore region and an empty image."""

import json

import numpy as np
import scipy.io
from PIL import Image

PEOPLE = [[10, 10, 40, 200], [100, 10, 40, 100]]  # xywh; the first area overflows 8 bits
REGION = [200, 10, 50, 100]
FOUND = [([10, 10, 40, 200], 0.9), ([205, 10, 40, 100], 0.8), ([150, 120, 40, 100], 0.7)]
SIZE = {"width": 300, "height": 250}
FOLDERS = ["mot", "yolo/data.yaml", "yolo/labels/val", "voc"]  # the labels that take several files


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(folder, files):
    """Text as it is, a (width, height) tuple as an image, and anything else as JSON."""
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, tuple):
            Image.new("RGB", contents).save(path)
        else:
            path.write_text(contents if isinstance(contents, str) else json.dumps(contents))


def voc(objects, file_name="", size=(300, 250)):
    """`objects` are (name, xywh, difficult)."""
    parts = [
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>\n"
        f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>\n"
        "</bndbox></object>\n"
        for name, (x, y, w, h), difficult in objects
    ]
    return (
        f"<annotation>\n<filename>{file_name}</filename>\n<size><width>{size[0]}</width>"
        f"<height>{size[1]}</height></size>\n{''.join(parts)}</annotation>\n"
    )


def yolo(objects, width=300, height=250):
    """`objects` are (class, xywh)."""
    return "".join(
        f"{kind} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
        for kind, (x, y, w, h) in objects
    )


def _write_folders(folder):
    rows = zip((*PEOPLE, REGION), ("1,1,1.0", "1,1,0.5", "0,7,1.0"), strict=True)
    gt = "".join(f"1,1,{x + 1},{y + 1},{w},{h},{rest}\n" for (x, y, w, h), rest in rows)
    people = [("person", box, 0) for box in PEOPLE]
    files = {
        "mot/gt/gt.txt": gt + "2,9,201,11,50,100,0,3,1.0\n",
        "mot/seqinfo.ini": "[Sequence]\nseqLength=2\nimWidth=300\nimHeight=250\n",
        "voc/001.xml": voc([*people, ("person", REGION, 1)], "001.png"),
        "voc/002.xml": voc([("car", REGION, 0)], "002.png"),
        # YOLO has no ignore regions.
        "yolo/data.yaml": "train: images/val\nval: images/val\nnames:\n  0: car\n  1: person\n",
        "yolo/labels/val/001.txt": yolo([(1, PEOPLE[0]), (1, PEOPLE[1]), (0, REGION)]),
        "yolo/images/val/001.png": (300, 250),
        "yolo/images/val/002.png": (300, 250),
    }
    write(folder, files)


def write_samples(folder):
    _write_folders(folder)
    people = [{"tag": "person", "fbox": box, "vbox": box} for box in PEOPLE]
    boxes = [*people, {"tag": "person", "fbox": REGION, "extra": {"ignore": 1}}]
    (folder / "labels.odgt").write_text(
        lines({"ID": "001", "gtboxes": boxes}, {"ID": "002", "gtboxes": []})
    )

    labels = [{"image_id": 1, "bbox": box, "category_id": 1} for box in (*PEOPLE, REGION)]
    labels[2]["iscrowd"] = 1
    coco = {
        "images": [{"id": n, "file_name": f"town/00{n}.png", **SIZE} for n in (1, 2)],
        "categories": [{"id": 3, "name": "car"}, {"id": 1, "name": "person"}],
        "annotations": [*labels, {"image_id": 2, "bbox": REGION, "category_id": 3}],
    }
    (folder / "coco.json").write_text(json.dumps(coco, indent=1))
    city = coco | {"annotations": [label | {"vis_ratio": 1} for label in labels]}
    (folder / "city.json").write_text(json.dumps(city))

    rows = np.uint8(
        [[kind, *box, 0, *box] for kind, box in zip((1, 1, 2), (*PEOPLE, REGION), strict=True)]
    )
    cells = np.empty((1, 2), object)
    cells[0] = [
        {"cityname": "town", "im_name": f"00{n}.png", "bbs": rows[: 6 - 3 * n]} for n in (1, 2)
    ]
    scipy.io.savemat(folder / "city.mat", {"anno_val_aligned": cells})

    found = [{"box": box, "score": score} for box, score in FOUND]
    (folder / "results.jsonl").write_text(lines({"ID": "001", **SIZE, "dtboxes": found}))
    results = [
        {"image_id": 1, "category_id": 1, "bbox": box, "score": score} for box, score in FOUND
    ]
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    xywh = np.array([box for box, _ in FOUND])
    corners, scores = np.c_[xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], [score for _, score in FOUND]
    np.savez(folder / "candidates.npz", boxes=corners, scores=scores, image_id=[1] * 3, **SIZE)
