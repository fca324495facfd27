"""Serves `crowdnms export`: appends `postprocess` to a detector's ONNX model."""
