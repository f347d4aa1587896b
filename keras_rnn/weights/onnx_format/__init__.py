"""ONNX's GRU, RNN and LSTM nodes."""
