"""Finding a checkpoint and reading its files, wherever they are. Nothing here knows a model."""
