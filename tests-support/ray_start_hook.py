"""What `ray start` calls on a test host, through RAY_START_HOOK, before it starts the node's processes.

Even with `--node-ip-address`, the command and the node's agent each look for a route to a public DNS server, to learn
the host's outside address.
"""

import os

from ray._private import services


def stay_inside(settings, is_head):
    services.node_ip_address_from_perspective = lambda address=None: settings.node_ip_address
    # Only for its children: with this variable, the command itself would join no cluster.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
