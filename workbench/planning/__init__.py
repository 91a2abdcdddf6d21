"""From a source to a Plan. Nothing here loads weights."""
