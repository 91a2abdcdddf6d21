"""These modules render records as HTML and text. They escape whatever a user or a model wrote."""
