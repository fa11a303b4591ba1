"""What every layer uses: errors, settings, units, files and processes."""
