"""One tiny data set in every file format: two people, an ignore region and an empty image."""

import json

import numpy as np
import scipy.io

PEOPLE = [[10, 10, 40, 200], [100, 10, 40, 100]]  # xywh; the first area overflows 8 bits
REGION = [200, 10, 50, 100]
FOUND = [([10, 10, 40, 200], 0.9), ([205, 10, 40, 100], 0.8), ([150, 120, 40, 100], 0.7)]
SIZE = {"width": 300, "height": 250}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_samples(folder):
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
