"""Two Ray nodes on loopback. Prints their address, and stops when its input closes."""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage statistics off, this process asks the clouds' metadata addresses which
# cloud it is on. No task needs it.
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *_, **__: None

cluster = Cluster()
options = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "include_log_monitor": False}
cluster.add_node(**options, include_dashboard=False, no_monitor=True)
cluster.add_node(**options)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
