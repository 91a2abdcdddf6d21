"""Records as HTML and text. Whatever a user or a model wrote is escaped here."""
