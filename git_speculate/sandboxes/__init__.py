"""Sandbox providers: their protocol, and Podman, Kubernetes and the host."""
