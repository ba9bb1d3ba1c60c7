"""Starting and joining Ray, and placing and watching its actors."""
