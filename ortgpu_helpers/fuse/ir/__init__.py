"""The intermediate form, which knows neither ONNX's operators nor any device."""
