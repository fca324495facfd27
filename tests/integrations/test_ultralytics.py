"""swap_ultralytics_nms, on untrained models whose heads are made to give varied boxes."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crowdnms
from crowdnms.integrations import swap_ultralytics_nms

torch = pytest.importorskip("torch")
TASKS = {"detect": "yolov8n", "pose": "yolov8n-pose", "segment": "yolov8n-seg"}
QUIET = {"imgsz": 96, "verbose": False, "device": "cpu"}
FRAME = np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8)
FRAMES = [np.roll(FRAME, shift, 1) for shift in range(3)]


@pytest.fixture
def ultralytics(contained_ultralytics, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # it sets this for good
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    pytest.importorskip("ultralytics.models")  # which the package loads only on first use
    yield pytest.importorskip("ultralytics")
    torch.set_num_threads(threads)


@pytest.fixture
def make(ultralytics):
    def make_model(name):
        torch.manual_seed(0)
        model = ultralytics.YOLO(f"{TASKS.get(name, name)}.yaml")
        network, head = model.model, model.model.model[-1]
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        with torch.no_grad():
            # Fits the norms, or the signal dies out on its way.
            network.train()(torch.tensor(np.array(FRAMES)).flip(3).permute(0, 3, 1, 2) / 255)
            for boxes, scores in zip(head.cv2, head.cv3, strict=True):
                boxes[-1].bias.copy_(-0.4 * torch.arange(head.reg_max).repeat(4))
                scores[-1].bias.fill_(-9)
                scores[-1].bias[:3] = 0.7
        network.eval()
        return model

    return make_model


def assert_same_results(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        for name in ("boxes", "keypoints", "masks"):
            if getattr(other, name) is not None or getattr(own, name) is not None:
                assert_array_equal(getattr(own, name).data, getattr(other, name).data)


@pytest.mark.parametrize("task", TASKS)
def test_greedy_predicts_the_librarys_own_results(make, task):
    theirs, ours = make(task), swap_ultralytics_nms(make(task), "greedy")
    tensor = torch.rand(2, 3, 64, 96)
    calls = [{}, {"iou": 0.3}, {"max_det": 3}, {"classes": [0, 2]}, {"classes": 1, "max_det": 2}]
    calls += [
        {"agnostic_nms": True, "classes": [0, 99], "iou": 0.4},
        {"conf": 1, "classes": [0]},
        {"conf": 1},
        {"conf": 0.6},
    ]
    assert 10 < len(theirs(FRAME, **QUIET)[0]) < len(theirs(FRAME, iou=1, **QUIET)[0])
    for number, call in enumerate(calls):
        source = tensor if number % 3 == 1 else FRAMES[:2]
        assert_same_results(ours(source, **call, **QUIET), theirs(source, **call, **QUIET))
    assert ours.predictor.crowdnms_calls == len(calls)


@pytest.mark.parametrize(
    ("task", "method"), [("detect", "ma"), ("pose", "soft"), ("segment", "soft")]
)
def test_rescoring_is_the_method_on_the_librarys_candidates(make, task, method):
    model = make(task)
    everything = model(FRAME, iou=1, **QUIET)[0]
    raw = model.predictor.model(model.predictor.preprocess([FRAME]))
    while not torch.is_tensor(raw):
        raw = raw[0]
    scores, labels = raw[0, 4 : 4 + len(model.names)].max(0)
    zeros = (0, 0) if method == "ma" else ()
    options = {"classes": labels, "score_threshold": 0.25, "box_format": "cxcywh"}
    kept = getattr(crowdnms, f"{method}_nms")(raw[0, :4].T, scores, *zeros, 0.4, **options)
    assert (kept.scores < scores[kept.indices]).any()
    # By score, since the library drops a box whose mask is empty.
    own, places = (scores[kept.indices, None] == everything.boxes.conf).nonzero(as_tuple=True)
    expected = everything[places]
    expected.boxes.data = expected.boxes.data.clone()
    expected.boxes.data[:, 4] = kept.scores[own]
    swap_ultralytics_nms(model, "greedy", max_detections=1)  # a second swap replaces the first
    assert len(model(FRAME, **QUIET)[0]) == 1
    assert_same_results(swap_ultralytics_nms(model, method)(FRAME, iou=0.4, **QUIET), [expected])
    swap_ultralytics_nms(model, method, iou_threshold=0.4, score_threshold=0.25)
    assert_same_results(model(FRAME, conf=0.9, **QUIET), [expected])


@pytest.mark.parametrize(
    "setting", [{"method": "greedy"}, {"method": "ma", "density": 0, "count": 0}]
)
def test_a_saved_setting_gives_what_postprocess_gives(make, setting):
    model, setting = make("detect"), setting | {"iou_threshold": 0.4, "score_threshold": 0.3}
    found = swap_ultralytics_nms(model, **setting)(FRAME, **QUIET)[0].boxes
    raw = model.predictor.model(model.predictor.preprocess([FRAME]))
    while not torch.is_tensor(raw):
        raw = raw[0]
    wanted = crowdnms.postprocess(raw[0, :4].T, raw[0, 4:].T, box_format="cxcywh", **setting)
    assert len(found) > 5
    assert_array_equal(found.conf, wanted.scores)
    assert_allclose(found.xyxy, wanted.boxes.clamp(0, 96), atol=1e-4)


def test_rotated_boxes_are_suppressed_by_their_true_iou(make, tmp_path):
    model = make("yolov8n-obb")
    everything = model(FRAME, iou=1, **QUIET)[0].obb
    rectangles, options = everything.xywhr, {"classes": everything.cls, "box_format": "cxcywh"}
    upright = crowdnms.greedy_nms(rectangles[:, :4], everything.conf, 0.4, **options)
    kept = crowdnms.greedy_nms(
        rectangles[:, :4], everything.conf, 0.4, angles=rectangles[:, 4], **options
    )
    assert kept.indices.tolist() != upright.indices.tolist()
    found = swap_ultralytics_nms(model, "greedy")(FRAME, iou=0.4, **QUIET)[0].obb
    assert_array_equal(found.data, everything.data[kept.indices])
    call = {"data": write_data_set(tmp_path, model), "plots": False, "project": tmp_path} | QUIET
    assert model.val(**call, workers=0, rect=False).results_dict["metrics/mAP50(B)"] > 0
    assert len(model.track(FRAME, tracker="bytetrack.yaml", **QUIET)[0].obb)


def write_data_set(folder, model):
    """Labels half of the model's own detections, so that its figures are not 0."""
    from PIL import Image

    for part in ("images", "labels"):
        (folder / part).mkdir()
    for number, frame in enumerate(FRAMES):
        Image.fromarray(frame[..., ::-1]).save(folder / "images" / f"{number}.png")
        found, lines = model(frame, **QUIET)[0], []
        for each in found.obb or ():
            corners = each.xyxyxyxyn.ravel()
            if 0 <= corners.min() <= corners.max() <= 1:
                lines.append(" ".join(f"{float(n):g}" for n in (each.cls, *corners)))
        for each in found.boxes[::2] if found.boxes else ():
            box, (x1, y1, x2, y2) = each.xywhn[0], each.xyxyn[0]
            shape = [x1, y1, x2, y1, x2, y2, x1, y2] if model.task == "segment" else box
            points = [*box[:2], 2] * 17 if model.task == "pose" else []
            lines.append(" ".join(f"{float(n):g}" for n in (each.cls, *shape, *points)))
        (folder / "labels" / f"{number}.txt").write_text("\n".join(lines))
    described = f"path: {folder}\ntrain: images\nval: images\nkpt_shape: [17, 3]\n"
    (folder / "data.yaml").write_text(f"{described}nc: {len(model.names)}")
    return str(folder / "data.yaml")


@pytest.mark.parametrize("task", TASKS)
def test_val(make, task, tmp_path):
    model = make(task)
    call = {"data": write_data_set(tmp_path, model), "plots": False, "project": tmp_path} | QUIET

    def figures():
        return model.val(**call, conf=0.05, max_det=60, workers=0, rect=False).results_dict

    theirs = figures()
    assert theirs["metrics/mAP50(B)"] > 0
    swap_ultralytics_nms(model, "greedy")
    assert figures() == theirs
    swap_ultralytics_nms(model, "soft", iou_threshold=0.2)
    assert figures() != theirs


@pytest.mark.parametrize(
    ("task", "tracker"),
    [
        ("detect", "tracktrack"),
        ("pose", "tracktrack"),
        ("segment", "bytetrack"),
        ("detect", "botsort"),
    ],
)
def test_track(make, ultralytics, task, tracker, tmp_path):
    """TrackTrack asks for a second, looser NMS, and re-identification asks for the anchors."""
    pytest.importorskip("lap")
    settings = (ultralytics.utils.ROOT / "cfg" / "trackers" / f"{tracker}.yaml").read_text()
    (tmp_path / "own.yaml").write_text(settings.replace("with_reid: False", "with_reid: True"))
    call = {"tracker": str(tmp_path / "own.yaml"), "persist": True, "max_det": 30} | QUIET
    call |= {"classes": [0, 2], "conf": 0.75} if tracker == "botsort" else {}
    theirs = make(task)
    ours = swap_ultralytics_nms(make(task), "greedy", iou_threshold=0.3)
    for frame in FRAMES:
        expected = theirs.track(frame, iou=0.3, **call)
        assert_same_results(ours.track(frame, **call), expected)
    assert expected[0].boxes.is_track
    if tracker == "botsort":
        tracks = [m.predictor.trackers[0].tracked_stracks for m in (ours, theirs)]
        assert_array_equal(*([track.curr_feat for track in each] for each in tracks))
    if (task, tracker) == ("detect", "tracktrack"):
        assert ours.predictor.crowdnms_calls == 2 * len(FRAMES)
        tensor = torch.rand(1, 3, 96, 96)
        raw = theirs.predictor.model(tensor)
        loose = [m.predictor.postprocess(raw, tensor, tensor, iou=0.95) for m in (ours, theirs)]
        assert_same_results(*loose)


def test_boxes_on_the_gate_and_of_negative_size(make, monkeypatch, ultralytics):
    raw = torch.zeros(1, 84, 9)
    rows = [[20, 20, 10, 30, 0.9], [20, 30, 10, 30, 0.8], [20, 20, -10, 30, 0.7]]
    raw[0, :5, :3] = torch.tensor(rows).T
    predictor = ultralytics.models.yolo.detect.DetectionPredictor
    monkeypatch.setattr(predictor, "inference", lambda *_: raw.clone())
    model = make("detect")
    theirs = model(FRAME, iou=0.5, **QUIET)
    assert len(theirs[0]) == 3
    assert_same_results(swap_ultralytics_nms(model, "greedy")(FRAME, iou=0.5, **QUIET), theirs)
    soft = swap_ultralytics_nms(model)(FRAME, iou=0.5, **QUIET)[0]
    assert_allclose(soft.boxes.conf, [0.9, 0.7, 0.4])


def test_classes(make, monkeypatch, ultralytics):
    raw = torch.zeros(2, 84, 9)
    raw[:, :4] = torch.tensor([[10.0 * n + 5, 20, 8, 30] for n in range(9)]).T
    raw[0, 4:7, :4] = torch.tensor([[0.9, 0.5, 0], [0.5, 0.8, 0], [0.7, 0.7, 0], [0, 0, 0.6]]).T
    raw[1, 4:7, 1] = torch.tensor([0.4, 0, 0])
    predictor = ultralytics.models.yolo.detect.DetectionPredictor
    monkeypatch.setattr(predictor, "inference", lambda *_: raw.clone())
    theirs, ours = make("detect"), swap_ultralytics_nms(make("detect"), "greedy")
    for classes in (0, [1], [2, 0, 2], [], [-1], [80]):
        assert_same_results(*(m(FRAMES[:2], classes=classes, **QUIET) for m in (ours, theirs)))
    raw[0, 4, 8] = torch.nan
    with pytest.raises(ValueError, match="nan"):
        ours(FRAMES[:2], classes=[0], **QUIET)
    raw[0, 4, 8] = 0
    swap_ultralytics_nms(ours, "greedy", score_threshold=-1)
    assert ours(FRAMES[:2], classes=[2], **QUIET)[0].boxes.cls.tolist() == [2]
    swap_ultralytics_nms(ours, "soft", score_threshold=[0.8, 0.5] + [0.9] * 78)
    assert ours(FRAMES[:2], **QUIET)[0].boxes.cls.tolist() == [0, 1]
    assert ours(FRAMES[:2], classes=[1, 2], **QUIET)[0].boxes.cls.tolist() == [1]


def test_a_users_own_predictor_is_kept(make, ultralytics):
    class Counting(ultralytics.models.yolo.detect.DetectionPredictor):
        def postprocess(self, *arguments):
            self.frames = getattr(self, "frames", 0) + 1
            return super().postprocess(*arguments)

    class Bypassing(Counting):
        def postprocess(self, *_):
            return []

    model = copy.deepcopy(swap_ultralytics_nms(make("detect"), max_detections=2))
    assert [len(model(f, predictor=Counting, **QUIET)[0]) for f in FRAMES] == [2, 2, 2]
    assert model.predictor.frames == 3
    with pytest.raises(TypeError, match="Bypassing has no NMS"):
        model(FRAME, predictor=Bypassing, **QUIET)


def test_it_refuses_what_it_cannot_serve(make, ultralytics):
    model = make("yolo26n")
    for wrong, error, message in [
        ({"method": "noh"}, ValueError, "method must be one of"),
        ({"sigma": -1}, ValueError, "sigma"),
        ({"iou": 0.5}, TypeError, "takes no iou"),
        ({"classes": [0]}, TypeError, "Ultralytics decides"),
    ]:
        with pytest.raises(error, match=message):
            swap_ultralytics_nms(model, **wrong)
    assert len(model(FRAME, nms=False, conf=0, **QUIET)[0])  # still its own
    assert len(swap_ultralytics_nms(model)(FRAME, nms=None, **QUIET)[0])
    with pytest.raises(ValueError, match="without nms=False"):
        model(FRAME, nms=False, **QUIET)
    with pytest.raises(TypeError, match="got DetectionModel"):
        swap_ultralytics_nms(model.model)
    with pytest.raises(ValueError, match="task must be one of"):
        swap_ultralytics_nms(ultralytics.YOLO("yolov8n-cls.yaml"))
    with pytest.raises(TypeError, match="RTDETRPredictor has no NMS"):
        swap_ultralytics_nms(ultralytics.RTDETR(model))


@pytest.mark.parametrize(
    ("method", "options", "mode", "call", "wanted"),
    [
        ("soft", {}, "predict", {}, (0.5, 0.25)),
        ("ma", {}, "track", {}, (0.5, 0.25)),
        ("greedy", {}, "track", {}, (0.7, 0.1)),
        ("soft", {}, "predict", {"iou": 0.6, "conf": 0.1}, (0.6, 0.1)),
        ("soft", {"iou_threshold": 0.7, "score_threshold": 0.1}, "track", {}, (0.7, 0.1)),
    ],
)
def test_the_advised_thresholds_are_the_defaults(
    make, monkeypatch, method, options, mode, call, wanted
):
    model, seen = swap_ultralytics_nms(make("detect"), method, **options), []

    def postprocess(*arguments, **named):
        seen.append((named["iou_threshold"], named["score_threshold"]))
        return crowdnms.postprocess(*arguments, **named)

    monkeypatch.setattr("crowdnms.integrations._ultralytics.postprocess", postprocess)
    tracker = {"tracker": "bytetrack.yaml"} if mode == "track" else {}
    for _ in range(2):
        getattr(model, mode)(FRAME, **call, **tracker, **QUIET)
    assert_allclose(seen, [wanted] * 2, rtol=1e-6)
