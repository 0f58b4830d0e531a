"""The engine behind tensor_maps/. It knows no model; tensor_maps/README.md defines the file format."""
