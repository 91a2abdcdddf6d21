"""These modules find the hardware, limits and package versions of this machine."""
