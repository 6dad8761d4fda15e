"""A race's options: their types, defaults and validation. No I/O."""
