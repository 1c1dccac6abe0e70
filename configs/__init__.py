"""Settings: the schema, YAML layering and the model registry."""
