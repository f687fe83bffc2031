"""Export of models to ONNX files that sherpa-onnx can run."""
