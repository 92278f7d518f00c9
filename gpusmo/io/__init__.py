"""Input and output: data readers, the model file, converters, and the public transformers."""
