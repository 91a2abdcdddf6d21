"""This package holds the plain records and errors that every layer shares."""
