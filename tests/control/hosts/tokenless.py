"""What a client without Ray's token gets from a cluster's listeners."""

import sys

# A client of Ray's own, since ours would stop at the missing token by itself.
_CLIENT = """
import sys, ray
try:
    ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=30)
except ray.exceptions.AuthenticationError:
    print("it was refused")
"""
REFUSED = "it was refused"
ENVIRONMENT = {"RAY_AUTH_MODE": "disabled", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def client_command(address):
    return [sys.executable, "-c", _CLIENT, address]
