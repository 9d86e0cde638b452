# The daemon's image, as deploy/Dockerfile builds it. None is published.
image: ""
imagePullSecrets: []

# A folder on each local drive. It must exist on every node, so that an unmounted drive does not fill the root disk.
drives: []
# The disk tier, over all the drives together.
disk: 1TB
# The tier in host memory. The pod asks for the sum of these two, and is limited to it.
hostGiB: 64
# For the process, its buffers, and an index of about 400 bytes for each block.
overheadGiB: 8
# Cores to ask for. They are not limited, since engines wait for a daemon that is throttled.
cpu: 4

# The socket is tierkv.sock in this directory of the node. Whoever may open it can read and change all of the cache.
socketDirectory: /run/tierkv
# The daemon runs as these, which are made the owners of its folders. The group may open the socket.
user: 10001
group: 10001

# HTTP, for probes, metrics, the live page and clients that have the admin key. Give "::" on an IPv6 cluster.
bind: 0.0.0.0
port: 8000

# A Secret of your own making, and the names of its entries. Leave the last two empty to go without.
secret:
  name: tierkv
  adminKey: admin-key
  remote: ""
  encryptionKeys: ""

# Further settings of `tierkv serve`, such as {write: on_eviction, max_block: 128MiB}.
settings: {}
# Further variables, as in a container's `env`.
env: []
serviceAccountName: ""

# The longest that a start may take to make the memory resident and to read the drives' index.
startupSeconds: 1800
# For a flush while it still serves (120 s), for requests to end (30 s), and for the last flush (120 s).
drainSeconds: 300
maxUnavailable: 1

nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: ""

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
serviceMonitor: {enabled: false, interval: 15s, labels: {}}
alerts: {enabled: false, labels: {}}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}
