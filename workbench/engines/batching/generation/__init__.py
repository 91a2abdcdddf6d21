"""These modules turn a chat or a completion into a sequence, and its tokens into a reply."""
