"""A race's state, transitions and documents. Pure: no I/O and no clock."""
