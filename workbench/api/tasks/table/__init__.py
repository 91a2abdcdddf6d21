"""These modules implement `Model.map`, which sends one prompt for each row of a table."""
