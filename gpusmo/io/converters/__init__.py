"""Conversion of fitted models to and from LIBSVM and scikit-learn, and to ONNX."""
