"""These modules turn telemetry into DataFrames, snapshots and reports."""
