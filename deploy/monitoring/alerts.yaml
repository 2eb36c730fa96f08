# docs/monitoring.md says what to do about each. Every node reports its whole site's queues and
# outboxes, so those rules take the maximum over the nodes.
groups:
  - name: meshmq
    rules:
      - alert: MeshMQNodeDown
        expr: up{job=~".*meshmq.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."
      - alert: MeshMQSiteDown
        expr: max by (site) (max_over_time(meshmq_ready[1d])) unless max by (site) (meshmq_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No node of site {{ $labels.site }} answers."
      - alert: MeshMQNoQuorum
        # Nodes that wait for their standby are not ready either, but that has another remedy.
        expr: max by (site) (meshmq_ready) == 0 unless on (site) meshmq_standby_blocking == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Site {{ $labels.site }} has no quorum, and accepts no persistent message."
      - alert: MeshMQVoterMissing
        # A standby node that is cut off reaches no voter, although all may be well.
        expr: >-
          max by (site) (
            meshmq_voters - meshmq_voters_reachable unless on (site, node) meshmq_standby == 1
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} is short of {{ $value }} of its nodes."
      - alert: MeshMQStandbyBlocking
        expr: max by (site) (meshmq_standby_blocking) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Site {{ $labels.site }} accepts no persistent message without its sync standby."
      - alert: MeshMQStandbyMissing
        expr: >-
          max by (site) (
            meshmq_standby_nodes - meshmq_standby_nodes_reachable
            unless on (site, node) meshmq_standby == 1
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} cannot reach {{ $value }} of its standby nodes."
      - alert: MeshMQStandbyBehind
        expr: >-
          max by (site, mode) (meshmq_standby_lag_seconds) > 30
          or max by (site, mode) (meshmq_standby_lag_entries) > 10000
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.mode }} standby of site {{ $labels.site }} is far behind."
      - alert: MeshMQStandbyGone
        expr: >-
          max by (site) (max_over_time(meshmq_standby_nodes[1d])) > 0
          and max by (site) (meshmq_standby_nodes and on (site, node) meshmq_ready == 1) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} had a standby, and now has none."
      - alert: MeshMQTwoGenerations
        expr: >-
          min by (site) (meshmq_site_generation and on (site, node) meshmq_ready == 1)
          < max by (site) (meshmq_site_generation and on (site, node) meshmq_ready == 1)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Generation {{ $value }} of site {{ $labels.site }} still serves, beside a later one."
      - alert: MeshMQFrequentElections
        expr: max by (site) (changes(meshmq_elections_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} keeps changing its leader."
      - alert: MeshMQFollowerBehind
        expr: meshmq_follower_lag_entries > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.follower }} is far behind site {{ $labels.site }}."
      - alert: MeshMQSlowDisk
        expr: histogram_quantile(0.99, rate(meshmq_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on node {{ $labels.node }} take {{ $value | humanizeDuration }}."
      - alert: MeshMQDiskLow
        expr: meshmq_disk_free_bytes / meshmq_disk_capacity_bytes < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} has {{ $value | humanizePercentage }} of its disk left."
      - alert: MeshMQDiskFull
        expr: meshmq_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: "Node {{ $labels.node }} is full, so site {{ $labels.site }} refuses publishers."
      - alert: MeshMQBufferFull
        # The threshold is low because a tenant is throttled at two thirds of the limit, and its
        # large messages sooner.
        expr: avg_over_time(meshmq_buffer_bytes[5m]) / meshmq_buffer_limit_bytes > 0.45
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is short of memory for {{ $labels.buffer }}."
      - alert: MeshMQLoopLag
        expr: histogram_quantile(0.99, rate(meshmq_loop_lag_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} stalls for {{ $value | humanizeDuration }} at a time."
      - alert: MeshMQClientsSlowed
        # A burst slows its own publisher, which is normal. This is for a load that never lets up.
        expr: rate(meshmq_clients_slowed_total[2m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Clients of node {{ $labels.node }} keep waiting: {{ $labels.reason }}."
      - alert: MeshMQSheddingClients
        expr: increase(meshmq_clients_shed_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} closes connections: {{ $labels.reason }}."
      - alert: MeshMQOverloaded
        expr: >-
          sum by (site, reason) (rate(meshmq_refused_total{reason=~"overloaded|limit-reached"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} refuses messages with {{ $labels.reason }}."
      - alert: MeshMQRefusingMessages
        expr: sum by (site, reason) (rate(meshmq_refused_total{reason=~".*-full"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Site {{ $labels.site }} refuses messages with {{ $labels.reason }}."
      - alert: MeshMQQueueNearlyFull
        expr: max by (site, tenant, queue) (meshmq_queue_fullness_ratio) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} is {{ $value | humanizePercentage }} full."
      - alert: MeshMQTenantNearlyFull
        expr: max by (site, tenant) (meshmq_tenant_fullness_ratio) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} is {{ $value | humanizePercentage }} full."
      - alert: MeshMQQueueStuck
        expr: >-
          max by (site, tenant, queue) (
            meshmq_queue_depth{queue!="#DEAD_MSG_QUEUE"} - meshmq_queue_scheduled
          ) > 0
          unless max by (site, tenant, queue) (rate(meshmq_queue_acknowledged_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} holds messages, and none is being acknowledged."
      - alert: MeshMQDeadLetters
        expr: max by (site, tenant, queue) (increase(meshmq_queue_dead_lettered_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} is giving up on messages."
      - alert: MeshMQPoisonMessage
        expr: max by (site, tenant, queue) (meshmq_queue_failing) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} holds messages that fail again and again."
      - alert: MeshMQQueueMissedDirect
        expr: max by (site, tenant, queue) (increase(meshmq_queue_missed_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.queue }} is full or paused, and misses direct messages."
      - alert: MeshMQTenantMissedDirect
        # This covers outboxes, and the queues that have no series of their own.
        expr: >-
          max by (site, tenant) (increase(meshmq_tenant_missed_total[15m])) > 0
          unless max by (site, tenant) (increase(meshmq_queue_missed_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "An outbox or a queue of tenant {{ $labels.tenant }} misses direct messages."
      - alert: MeshMQSessionsOverQuota
        expr: max by (site, tenant) (increase(meshmq_tenant_sessions_over_quota_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Absent MQTT sessions of tenant {{ $labels.tenant }} are running out of room."
      - alert: MeshMQDroppingDirect
        expr: sum by (site, reason) (rate(meshmq_direct_dropped_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} drops direct messages: {{ $labels.reason }}."
      - alert: MeshMQSiteUnreachable
        expr: max by (site, to_site) (meshmq_site_reachable) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} cannot reach {{ $labels.to_site }}."
      - alert: MeshMQOutboxBehind
        expr: >-
          max by (site, tenant, to_site) (meshmq_outbox_oldest_age_seconds) > 900
          or max by (site, tenant, to_site) (meshmq_outbox_fullness_ratio) > 0.8
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Messages for {{ $labels.to_site }} are piling up at {{ $labels.site }}."
      - alert: MeshMQSiteIsolated
        expr: max by (site) (meshmq_site_isolated) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} was restored, and has not been resumed."

      - alert: MeshMQMissedMessages
        # After a restore the count may already be above 0 at its first scrape, which `increase`
        # would miss.
        expr: >-
          max by (site, from_site) (meshmq_site_missed_messages_total) > 0
          unless max by (site, from_site) (meshmq_site_missed_messages_total)
          == max by (site, from_site) (meshmq_site_missed_messages_total offset 1h)
        labels: {severity: critical}
        annotations:
          summary: "Site {{ $labels.site }} lacks {{ $value }} messages from {{ $labels.from_site }}."
      - alert: MeshMQUpgradeUnfinished
        expr: max by (site) (meshmq_upgrade_waiting_nodes) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The upgrade of site {{ $labels.site }} waits for {{ $value }} of its nodes."
