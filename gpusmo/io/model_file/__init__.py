"""The model file, which docs/model-files.md specifies. Start at `serializer`."""
