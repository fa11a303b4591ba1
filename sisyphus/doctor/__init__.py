"""The checks of `sis doctor`."""
