"""Sandboxes as pods. docs/kubernetes.md shows how the parts fit together."""
