"""Every route shares this authentication, error handling and request tracking."""
