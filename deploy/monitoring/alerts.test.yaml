# For `promtool test rules`: the rules whose logic is more than a threshold.
rule_files: [alerts.yaml]
tests:
  - name: one node that is not ready is no lost quorum
    interval: 1m
    input_series:
      - {series: 'meshmq_ready{site="eu", node="eu1"}', values: 0x10}
      - {series: 'meshmq_ready{site="eu", node="eu2"}', values: 1x4 0x5}
    alert_rule_test:
      - {alertname: MeshMQNoQuorum, eval_time: 4m, exp_alerts: []}
      - alertname: MeshMQNoQuorum
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu}
            exp_annotations: {summary: "Site eu has no quorum, and accepts no persistent message."}
  - name: a site is down only when its last node has gone
    interval: 1m
    input_series:
      - {series: 'meshmq_ready{site="eu", node="eu1"}', values: 1 stale}
      - {series: 'meshmq_ready{site="eu", node="eu2"}', values: 1 0x5 stale}
    alert_rule_test:
      - {alertname: MeshMQSiteDown, eval_time: 6m, exp_alerts: []}
      - alertname: MeshMQSiteDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu}
            exp_annotations: {summary: No node of site eu answers.}
  - name: a queue is stuck only if messages are due and none is acknowledged
    interval: 1m
    input_series:
      - {series: 'meshmq_queue_depth{queue="stuck"}', values: 5x30}
      - {series: 'meshmq_queue_scheduled{queue="stuck"}', values: 0x30}
      - {series: 'meshmq_queue_acknowledged_total{queue="stuck"}', values: 7x30}
      - {series: 'meshmq_queue_depth{queue="busy"}', values: 5x30}
      - {series: 'meshmq_queue_scheduled{queue="busy"}', values: 0x30}
      - {series: 'meshmq_queue_acknowledged_total{queue="busy"}', values: 0+9x30}
      - {series: 'meshmq_queue_depth{queue="later"}', values: 5x30}
      - {series: 'meshmq_queue_scheduled{queue="later"}', values: 5x30}
    alert_rule_test:
      - alertname: MeshMQQueueStuck
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, queue: stuck}
            exp_annotations:
              summary: Queue stuck holds messages, and none is being acknowledged.
  - name: missed messages alert for an hour, even if the count was never seen at 0
    interval: 1m
    input_series:
      - {series: 'meshmq_site_missed_messages_total{site="eu", from_site="us"}', values: 7x90}
      - {series: 'meshmq_site_missed_messages_total{site="eu", from_site="ap"}', values: 0x90}
    alert_rule_test:
      - alertname: MeshMQMissedMessages
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu, from_site: us}
            exp_annotations: {summary: Site eu lacks 7 messages from us.}
      - {alertname: MeshMQMissedMessages, eval_time: 80m, exp_alerts: []}
  - name: a burst that slows its publisher is no alert, and a load that lasts is
    interval: 1m
    input_series:
      - {series: 'meshmq_clients_slowed_total{node="eu1", reason="log"}', values: 0+900x5 4500x25}
      - {series: 'meshmq_clients_slowed_total{node="eu2", reason="log"}', values: 0+900x30}
    alert_rule_test:
      - alertname: MeshMQClientsSlowed
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, node: eu2, reason: log}
            exp_annotations: {summary: "Clients of node eu2 keep waiting: log."}
  - name: missed direct messages name their queue, or else their tenant
    interval: 1m
    input_series:
      - {series: 'meshmq_queue_missed_total{site="eu", tenant="a", queue="full"}', values: 0+5x10}
      - {series: 'meshmq_queue_missed_total{site="eu", tenant="b", queue="well"}', values: 0x10}
      - {series: 'meshmq_tenant_missed_total{site="eu", tenant="a"}', values: 0+5x10}
      - {series: 'meshmq_tenant_missed_total{site="eu", tenant="b"}', values: 0+1x10}
    alert_rule_test:
      - alertname: MeshMQQueueMissedDirect
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu, tenant: a, queue: full}
            exp_annotations: {summary: "Queue full is full or paused, and misses direct messages."}
      - alertname: MeshMQTenantMissedDirect
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu, tenant: b}
            exp_annotations: {summary: An outbox or a queue of tenant b misses direct messages.}
  - name: waiting for a sync standby is no lost quorum, and losing the primary region is
    interval: 1m
    input_series:
      - {series: 'meshmq_ready{site="eu", node="eu1"}', values: 0x4 stale}
      - {series: 'meshmq_standby_blocking{site="eu", node="eu1"}', values: 1x4 stale}
      - {series: 'meshmq_ready{site="eu", node="eu-s1"}', values: 0x10}
      - {series: 'meshmq_standby_blocking{site="eu", node="eu-s1"}', values: 0x10}
    alert_rule_test:
      - {alertname: MeshMQNoQuorum, eval_time: 3m, exp_alerts: []}
      - alertname: MeshMQStandbyBlocking
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu}
            exp_annotations:
              summary: Site eu accepts no persistent message without its sync standby.
      - {alertname: MeshMQStandbyBlocking, eval_time: 8m, exp_alerts: []}
      - alertname: MeshMQNoQuorum
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu}
            exp_annotations: {summary: "Site eu has no quorum, and accepts no persistent message."}
  - name: a standby that is cut off is missing, and the voters are not
    interval: 1m
    input_series:
      - {series: 'meshmq_standby{site="eu", node="eu1"}', values: 0x20}
      - {series: 'meshmq_voters{site="eu", node="eu1"}', values: 3x20}
      - {series: 'meshmq_voters_reachable{site="eu", node="eu1"}', values: 3x10 2x9}
      - {series: 'meshmq_standby_nodes{site="eu", node="eu1"}', values: 1x20}
      - {series: 'meshmq_standby_nodes_reachable{site="eu", node="eu1"}', values: 0x20}
      - {series: 'meshmq_standby{site="eu", node="eu-s1"}', values: 1x20}
      - {series: 'meshmq_voters{site="eu", node="eu-s1"}', values: 3x20}
      - {series: 'meshmq_voters_reachable{site="eu", node="eu-s1"}', values: 0x20}
    alert_rule_test:
      - {alertname: MeshMQVoterMissing, eval_time: 8m, exp_alerts: []}
      - alertname: MeshMQStandbyMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, site: eu}
            exp_annotations: {summary: Site eu cannot reach 1 of its standby nodes.}
      - alertname: MeshMQVoterMissing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, site: eu}
            exp_annotations: {summary: Site eu is short of 1 of its nodes.}
  - name: a standby is behind by seconds or by entries
    interval: 1m
    input_series:
      - {series: 'meshmq_standby_lag_seconds{site="eu", mode="async"}', values: 0+60x10}
      - {series: 'meshmq_standby_lag_entries{site="eu", mode="async"}', values: 3x10}
      - {series: 'meshmq_standby_lag_seconds{site="us", mode="async"}', values: 9x10}
      - {series: 'meshmq_standby_lag_entries{site="us", mode="async"}', values: 20000x10}
      - {series: 'meshmq_standby_lag_seconds{site="ap", mode="sync"}', values: 0.1x10}
      - {series: 'meshmq_standby_lag_entries{site="ap", mode="sync"}', values: 50x10}
    alert_rule_test:
      - alertname: MeshMQStandbyBehind
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, site: eu, mode: async}
            exp_annotations: {summary: The async standby of site eu is far behind.}
          - exp_labels: {severity: warning, site: us, mode: async}
            exp_annotations: {summary: The async standby of site us is far behind.}
  - name: after a forced promotion, the old region serves until it is stopped, and leaves no standby
    interval: 1m
    input_series:
      - {series: 'meshmq_ready{site="eu", node="eu1"}', values: 1x9 0x30}
      - {series: 'meshmq_site_generation{site="eu", node="eu1"}', values: 1x40}
      - {series: 'meshmq_standby_nodes{site="eu", node="eu1"}', values: 1x40}
      - {series: 'meshmq_ready{site="eu", node="eu-s1"}', values: 1x40}
      - {series: 'meshmq_site_generation{site="eu", node="eu-s1"}', values: 1x4 2x35}
      - {series: 'meshmq_standby_nodes{site="eu", node="eu-s1"}', values: 1x4 0x35}
      - {series: 'meshmq_ready{site="us", node="us1"}', values: 1x40}
      - {series: 'meshmq_standby_nodes{site="us", node="us1"}', values: 0x40}
    alert_rule_test:
      - {alertname: MeshMQTwoGenerations, eval_time: 4m, exp_alerts: []}
      - alertname: MeshMQTwoGenerations
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, site: eu}
            exp_annotations: {summary: "Generation 1 of site eu still serves, beside a later one."}
      - {alertname: MeshMQTwoGenerations, eval_time: 12m, exp_alerts: []}
      - alertname: MeshMQStandbyGone
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, site: eu}
            exp_annotations: {summary: "Site eu had a standby, and now has none."}
