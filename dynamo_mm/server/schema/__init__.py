"""The bodies that the routes take and give."""
