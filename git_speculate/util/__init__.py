"""General utilities, with no dependency on the other packages."""
