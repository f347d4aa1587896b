"""The kernel on TensorFlow, and its importer for the compiler."""
