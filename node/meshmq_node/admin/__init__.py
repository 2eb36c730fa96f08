"""Management of a site: its queues, users, rules, tenants, nodes and links.

Start with `services/`, which holds the operations. The other folders offer them to callers: `api/`
as /api/v1, `semp/` as Solace's management API, and `definitions/` as a file to export and apply.
`console/` serves the web console, and `metrics/` serves Prometheus.
"""
