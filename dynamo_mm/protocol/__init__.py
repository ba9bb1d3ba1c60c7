"""The frozen messages that cross process boundaries."""
