# The site's name, which must be unique in the mesh and cannot change later. By default, the
# release's name.
site: ""
# The number of nodes: 1, 3 or 5. Change it with `helm upgrade`, never with `kubectl scale`.
replicas: 3

image:
  repository: meshmq
  tag: "" # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

storage:
  size: 50Gi
  className: ""

# A CPU limit would delay heartbeats, and so cause elections. A node's memory budget is half of
# the memory limit, unless `env` sets MESHMQ_MEMORY_BUDGET.
resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 2Gi}

# A Secret with the keys `secret` and `admin-password`, and during a rotation `old-secret` and
# `old-admin-password`. The ServiceMonitor needs `metrics-token` too. By default one is generated,
# and kept.
existingSecret: ""

tls:
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`. By default one is generated, and kept. For
  # links, supply one whose certificate authority the other sites trust.
  existingSecret: ""
  # Whether clients must use TLS too. Nodes always use it with each other.
  clients: false

links:
  # A Secret with the key `link-secret`, the same at every site, and perhaps `old-link-secret`.
  existingSecret: ""
  # The nodes that this site dials, by site: {us: ["us-0.example.com", "us-1.example.com:5551"]}
  to: {}
  # A Service for each node, for other sites to dial, or this site's other region.
  service: {enabled: false, type: LoadBalancer, annotations: {}}

# A site with a standby has one release in each region. They need different release names, and the
# same `site`, `existingSecret` and certificate authority.
standby:
  # Whether new nodes of this release join as standby nodes. A node that has joined keeps its role,
  # which only `meshmq standby promote` changes, so set this to match after each promotion.
  enabled: false
  # Every node of the site in the other region, as `links.service` exposes them there:
  # ["eu-0.example.com", "eu-1.example.com:5551"]. Only one of the two releases needs it.
  peers: []

# The Service through which clients connect.
service: {type: ClusterIP, annotations: {}}

# Definitions in the format of `meshmq apply`. They are applied after each install and upgrade, and
# nothing is pruned.
definitions: {}

networkPolicy:
  enabled: false
  clientsFrom: [{podSelector: {}}] # By default, this namespace. Add that of Prometheus.
  # The sites that dial this one, and this site's other region: [{ipBlock: {cidr: 203.0.113.0/24}}]
  linksFrom: []

# For the Prometheus Operator.
serviceMonitor: {enabled: false, labels: {}}

# More settings, such as MESHMQ_LOG_LEVEL or MESHMQ_JWKS_PROXY. A token issuer's private authority
# goes in its tenant's `oauth.ca`, in `definitions`.
env: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
clusterDomain: cluster.local
