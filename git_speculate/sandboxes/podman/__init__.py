"""Sandboxes as Podman containers."""
