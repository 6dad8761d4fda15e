"""The proxy on the host that filters, authenticates and meters a sandbox's network traffic.

A socket goes from `proxy` to `connection`, which tunnels it or gives its requests to `forwarding`.
"""
