"""Passes that remove work, or respell it so that it fuses."""
