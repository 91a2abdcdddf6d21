"""These modules read what a checkpoint's config and file headers say."""
