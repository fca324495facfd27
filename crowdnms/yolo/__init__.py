"""A detector's ONNX file with a YOLO-style head: runs it, or appends NMS to it."""
