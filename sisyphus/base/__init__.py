"""What every layer uses: errors, settings, units and processes."""
