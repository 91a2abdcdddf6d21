"""These modules choose devices, dtype and sizes, as pure functions of the model and the machine."""
