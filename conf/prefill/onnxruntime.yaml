name: onnxruntime
