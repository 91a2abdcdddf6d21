"""Planning turns a model's source into a Plan. Nothing here loads weights."""
