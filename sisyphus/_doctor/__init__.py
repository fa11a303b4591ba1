"""Private. The checks of `sis doctor`."""
