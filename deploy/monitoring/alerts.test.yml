# promtool test rules alerts.test.yml
#
# Each case has series that must fire and series that must not, and lists all that fires.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a process that is gone, but not a restart or another job
    interval: 1m
    input_series:
      - {series: 'up{job="tercet", instance="gone"}', values: 1 0 0 0}
      - {series: 'up{job="tercet", instance="restarts"}', values: 1 0 1 0}
      - {series: 'up{job="other", instance="gone"}', values: 0 0 0 0}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="TercetDown", job="tercet", instance="gone"}', value: 1}

  - name: volumes
    interval: 1m
    input_series:
      - {series: 'tercet_volume_available{volume="down"}', values: 0x15}
      - {series: 'tercet_volume_members{volume="down"}', values: 3x15}
      - {series: 'tercet_volume_current_members{volume="down"}', values: 1x15}
      - {series: 'tercet_volume_failures_tolerated{volume="down"}', values: 0x15}
      - {series: 'tercet_volume_available{volume="2 of 3"}', values: 1x15}
      - {series: 'tercet_volume_members{volume="2 of 3"}', values: 3x15}
      - {series: 'tercet_volume_current_members{volume="2 of 3"}', values: 2x15}
      - {series: 'tercet_volume_failures_tolerated{volume="2 of 3"}', values: 0x15}
      - {series: 'tercet_volume_available{volume="4 of 5"}', values: 1x15}
      - {series: 'tercet_volume_members{volume="4 of 5"}', values: 5x15}
      - {series: 'tercet_volume_current_members{volume="4 of 5"}', values: 4x15}
      - {series: 'tercet_volume_failures_tolerated{volume="4 of 5"}', values: 1x15}
      - {series: 'tercet_volume_available{volume="1 of 1"}', values: 1x15}
      - {series: 'tercet_volume_members{volume="1 of 1"}', values: 1x15}
      - {series: 'tercet_volume_current_members{volume="1 of 1"}', values: 1x15}
      - {series: 'tercet_volume_failures_tolerated{volume="1 of 1"}', values: 0x15}
      - {series: 'tercet_volume_available{volume="standby"}', values: 1x15}
      - {series: 'tercet_volume_members{volume="standby"}', values: 0x15}
      - {series: 'tercet_volume_current_members{volume="standby"}', values: 0x15}
      - {series: 'tercet_volume_failures_tolerated{volume="standby"}', values: 0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TercetVolumeDown", volume="down"}', value: 1}
          - {labels: '{alertname="TercetVolumeAtRisk", volume="2 of 3"}', value: 1}
          - {labels: '{alertname="TercetVolumeDegraded", volume="2 of 3"}', value: 1}
          - {labels: '{alertname="TercetVolumeDegraded", volume="4 of 5"}', value: 1}

  - name: lag, but not writes in flight or a replica that is being added
    interval: 1m
    input_series:
      - {series: 'tercet_replica_lag_writes{volume="v", replica="busy"}', values: 900x5}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="busy"}', values: 0+6000000x5}
      - {series: 'tercet_replica_member{volume="v", replica="busy"}', values: 1x5}
      - {series: 'tercet_replica_oldest_write_age_seconds{volume="v", replica="busy"}', values: 0 0 0 2 0 0}
      - {series: 'tercet_replica_lag_writes{volume="v", replica="behind"}', values: 900x5}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="behind"}', values: 0+6000x5}
      - {series: 'tercet_replica_member{volume="v", replica="behind"}', values: 1x5}
      - {series: 'tercet_replica_lag_writes{volume="v", replica="hung"}', values: 1x5}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="hung"}', values: 70x5}
      - {series: 'tercet_replica_member{volume="v", replica="hung"}', values: 1x5}
      - {series: 'tercet_replica_oldest_write_age_seconds{volume="v", replica="hung"}', values: 0+60x5}
      - {series: 'tercet_replica_lag_writes{volume="v", replica="new"}', values: 90000x5}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="new"}', values: 0x5}
      - {series: 'tercet_replica_member{volume="v", replica="new"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TercetReplicaLagging", volume="v", replica="behind"}', value: 1}
          - {labels: '{alertname="TercetReplicaLagging", volume="v", replica="hung"}', value: 1}
          - {labels: '{alertname="TercetReplicaStalled", volume="v", replica="hung"}', value: 1}
    alert_rule_test:
      - alertname: TercetReplicaLagging
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, volume: v, replica: behind}
            exp_annotations:
              summary: behind lacks 900 writes of v
              description: &advice Clients do not notice while a majority answers. Check its disk and its link.
          - exp_labels: {severity: warning, volume: v, replica: hung}
            exp_annotations: {summary: hung lacks 1 writes of v, description: *advice}

  - name: a slow replica, but not a remote one beside a local one, an idle one, or slow disks all round
    interval: 1m
    input_series:
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="idle"}', values: 0x15}
      - {series: 'tercet_replica_write_latency_seconds_sum{volume="v", replica="idle"}', values: 0x15}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="local"}', values: 0+100000x15}
      - {series: 'tercet_replica_write_latency_seconds_sum{volume="v", replica="local"}', values: 0+1x15}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="remote"}', values: 0+100000x15}
      - {series: 'tercet_replica_write_latency_seconds_sum{volume="v", replica="remote"}', values: 0+50x15}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="v", replica="slow"}', values: 0+100000x15}
      - {series: 'tercet_replica_write_latency_seconds_sum{volume="v", replica="slow"}', values: 0+2000x15}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="w", replica="a"}', values: 0+1000x15}
      - {series: 'tercet_replica_write_latency_seconds_sum{volume="w", replica="a"}', values: 0+20x15}
      - {series: 'tercet_replica_write_latency_seconds_count{volume="w", replica="b"}', values: 0+1000x15}
      - {series: 'tercet_replica_write_latency_seconds_sum{volume="w", replica="b"}', values: 0+30x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TercetReplicaSlow", volume="v", replica="slow"}', value: 1}

  - name: flapping, and a repair that neither copies nor compares
    interval: 1m
    input_series:
      - {series: 'tercet_replica_disconnections_total{replica="flaps"}', values: 0+1x15}
      - {series: 'tercet_replica_disconnections_total{replica="restarted"}', values: 40x7 41x7}
      - {series: 'tercet_replica_state{replica="stuck", state="repairing"}', values: 1x15}
      - {series: 'tercet_replica_repair_remaining_bytes{replica="stuck"}', values: 500x15}
      - {series: 'tercet_replica_repair_copied_bytes_total{replica="stuck"}', values: 7x15}
      - {series: 'tercet_replica_state{replica="compares", state="repairing"}', values: 1x15}
      - {series: 'tercet_replica_repair_remaining_bytes{replica="compares"}', values: 500-10x15}
      - {series: 'tercet_replica_repair_copied_bytes_total{replica="compares"}', values: 0x15}
      - {series: 'tercet_replica_state{replica="current", state="repairing"}', values: 0x15}
      - {series: 'tercet_replica_repair_remaining_bytes{replica="current"}', values: 0x15}
      - {series: 'tercet_replica_repair_copied_bytes_total{replica="current"}', values: 0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TercetReplicaFlapping", replica="flaps"}', value: 1}
          - {labels: '{alertname="TercetRepairStuck", replica="stuck"}', value: 1}

  - name: etcd, and a core that works rather than spins
    interval: 1m
    input_series:
      - {series: 'tercet_etcd_unreachable{instance="cut off"}', values: 1x25}
      - {series: 'tercet_etcd_unreachable{instance="fine"}', values: 0x25}
      - {series: 'tercet_core_time_seconds_total{core="0", mode="busy"}', values: 0+58x25}
      - {series: 'tercet_core_time_seconds_total{core="1", mode="busy"}', values: 0+2x25}
      - {series: 'tercet_core_time_seconds_total{core="1", mode="idle"}', values: 0+58x25}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="TercetEtcdUnreachable", instance="cut off"}', value: 1}
          - {labels: '{alertname="TercetCoreSaturated", core="0", mode="busy"}', value: 1}

  - name: bad blocks and lost data, but not blocks that were mended long ago
    interval: 1m
    input_series:
      - {series: 'tercet_replica_bad_blocks_total{replica="rots"}', values: 3x80 4x9}
      - {series: 'tercet_replica_bad_blocks_total{replica="from the start"}', values: _x80 2x10}
      - {series: 'tercet_replica_bad_blocks_total{replica="long ago"}', values: 0 5x89}
      - {series: 'tercet_replica_damaged_blocks{replica="long ago"}', values: 0x90}
      - {series: 'tercet_replica_bad_blocks_total{replica="unmended"}', values: 5x90}
      - {series: 'tercet_replica_damaged_blocks{replica="unmended"}', values: 5x90}
      - {series: 'tercet_replica_bad_blocks_total{replica="sound"}', values: 0x90}
      - {series: 'tercet_volume_lost_bytes{volume="lost"}', values: 0x88 4096x1}
      - {series: 'tercet_volume_lost_bytes{volume="rewritten"}', values: 4096x80 0x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TercetBadBlocks", replica="rots"}', value: 1}
          - {labels: '{alertname="TercetBadBlocks", replica="from the start"}', value: 1}
          - {labels: '{alertname="TercetBadBlocks", replica="unmended"}', value: 1}
          - {labels: '{alertname="TercetDataLost", volume="lost"}', value: 1}

  - name: damaged snapshots and a schedule that keeps failing, but not one that has failed once
    interval: 1m
    input_series:
      - {series: 'tercet_replica_lost_snapshot_blocks{replica="blocks"}', values: 0x8 3x2}
      - {series: 'tercet_replica_lost_snapshots{replica="blocks"}', values: 0x10}
      - {series: 'tercet_replica_lost_snapshot_blocks{replica="map"}', values: 0x10}
      - {series: 'tercet_replica_lost_snapshots{replica="map"}', values: 0x8 1x2}
      - {series: 'tercet_replica_lost_snapshot_blocks{replica="mended"}', values: 3x5 0x5}
      - {series: 'tercet_volume_snapshot_schedule_failing{volume="fails"}', values: 1x10}
      - {series: 'tercet_volume_snapshot_schedule_failing{volume="once"}', values: 0x9 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TercetSnapshotsDamaged", replica="blocks"}', value: 1}
          - {labels: '{alertname="TercetSnapshotsDamaged", replica="map"}', value: 1}
          - {labels: '{alertname="TercetSnapshotScheduleFails", volume="fails"}', value: 1}

  - name: a late mirror, once for all its relays, but not one that has caught up or may lag more
    interval: 1m
    input_series:
      - {series: 'tercet_mirror_lag_seconds{instance="a", volume="cut", side="source"}', values: 0+60x20}
      - {series: 'tercet_mirror_max_lag_seconds{instance="a", volume="cut", side="source"}', values: 300x20}
      - {series: 'tercet_mirror_lag_seconds{instance="b", volume="cut", side="source"}', values: 0+60x20}
      - {series: 'tercet_mirror_max_lag_seconds{instance="b", volume="cut", side="source"}', values: 300x20}
      - {series: 'tercet_mirror_lag_seconds{volume="caught-up", side="source"}', values: 0+60x15 100x4}
      - {series: 'tercet_mirror_max_lag_seconds{volume="caught-up", side="source"}', values: 300x20}
      - {series: 'tercet_mirror_lag_seconds{volume="daily", side="target"}', values: 0+60x20}
      - {series: 'tercet_mirror_max_lag_seconds{volume="daily", side="target"}', values: 86400x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TercetMirrorLate", volume="cut", side="source"}', value: 1}

  - name: changed images, rollbacks and forks, also when they were mended between two scrapes
    interval: 1m
    input_series:
      - {series: 'tercet_replica_image_changes_total{replica="changed"}', values: 0x80 1x9}
      - {series: 'tercet_replica_image_changes_total{replica="stays changed"}', values: 1x90}
      - {series: 'tercet_replica_needs_check{replica="stays changed", reason="changed"}', values: 1x90}
      - {series: 'tercet_replica_image_changes_total{replica="upgraded"}', values: 0x90}
      - {series: 'tercet_replica_needs_check{replica="upgraded", reason="unsummed"}', values: 1x90}
      - {series: 'tercet_replica_rollbacks_total{replica="repaired"}', values: 0x80 1x9}
      - {series: 'tercet_replica_rollbacks_total{replica="waits"}', values: 1x90}
      - {series: 'tercet_replica_went_back{replica="waits"}', values: 1x90}
      - {series: 'tercet_replica_rollbacks_total{replica="long ago"}', values: 1x90}
      - {series: 'tercet_replica_went_back{replica="long ago"}', values: 0x90}
      - {series: 'tercet_replica_forked{replica="forked"}', values: 1x90}
      - {series: 'tercet_replica_forked{replica="long ago"}', values: 0x90}
      - {series: 'tercet_image_fault{path="removed"}', values: 1x90}
      - {series: 'tercet_image_fault{path="sound"}', values: 0x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TercetImageChanged", replica="changed"}', value: 1}
          - {labels: '{alertname="TercetImageChanged", replica="stays changed"}', value: 1}
          - {labels: '{alertname="TercetReplicaWentBack", replica="repaired"}', value: 1}
          - {labels: '{alertname="TercetReplicaWentBack", replica="waits"}', value: 1}
          - {labels: '{alertname="TercetReplicaForked", replica="forked"}', value: 1}
          - {labels: '{alertname="TercetImageFault", path="removed"}', value: 1}

  - name: a disk before and at its end, but not a device that its volume fills
    interval: 1m
    input_series:
      - {series: 'tercet_replica_free_bytes{replica="low"}', values: 50x30}
      - {series: 'tercet_replica_capacity_bytes{replica="low"}', values: 1000x30}
      - {series: 'tercet_replica_promised_bytes{replica="low"}', values: 2000x30}
      - {series: 'tercet_replica_used_bytes{replica="low"}', values: 950x30}
      - {series: 'tercet_replica_full{replica="low"}', values: 0x30}
      - {series: 'tercet_replica_free_bytes{replica="fills fast"}', values: 900-10x30}
      - {series: 'tercet_replica_capacity_bytes{replica="fills fast"}', values: 1000x30}
      - {series: 'tercet_replica_promised_bytes{replica="fills fast"}', values: 2000x30}
      - {series: 'tercet_replica_used_bytes{replica="fills fast"}', values: 100+10x30}
      - {series: 'tercet_replica_full{replica="fills fast"}', values: 0x30}
      - {series: 'tercet_replica_free_bytes{replica="half"}', values: 500x30}
      - {series: 'tercet_replica_capacity_bytes{replica="half"}', values: 1000x30}
      - {series: 'tercet_replica_promised_bytes{replica="half"}', values: 2000x30}
      - {series: 'tercet_replica_used_bytes{replica="half"}', values: 500x30}
      - {series: 'tercet_replica_full{replica="half"}', values: 0x30}
      - {series: 'tercet_replica_free_bytes{replica="device"}', values: 10x30}
      - {series: 'tercet_replica_capacity_bytes{replica="device"}', values: 1000x30}
      - {series: 'tercet_replica_promised_bytes{replica="device"}', values: 990x30}
      - {series: 'tercet_replica_used_bytes{replica="device"}', values: 990x30}
      - {series: 'tercet_replica_full{replica="device"}', values: 0x30}
      - {series: 'tercet_replica_free_bytes{replica="full"}', values: 0x30}
      - {series: 'tercet_replica_capacity_bytes{replica="full"}', values: 1000x30}
      - {series: 'tercet_replica_promised_bytes{replica="full"}', values: 2000x30}
      - {series: 'tercet_replica_used_bytes{replica="full"}', values: 1000x30}
      - {series: 'tercet_replica_full{replica="full"}', values: 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TercetDiskNearlyFull", replica="low"}', value: 1}
          - {labels: '{alertname="TercetDiskNearlyFull", replica="fills fast"}', value: 1}
          - {labels: '{alertname="TercetDiskFull", replica="full"}', value: 1}

  - name: a scrub that is a period late, but not one under way or on a standby
    interval: 1m
    input_series:
      - {series: 'tercet_volume_scrub_due_timestamp_seconds{volume="overdue"}', values: 0x90}
      - {series: 'tercet_volume_scrub_period_seconds{volume="overdue"}', values: 600x90}
      - {series: 'tercet_volume_state{volume="overdue", state="serving"}', values: 1x90}
      - {series: 'tercet_volume_scrub_due_timestamp_seconds{volume="under way"}', values: 0x90}
      - {series: 'tercet_volume_scrub_period_seconds{volume="under way"}', values: 86400x90}
      - {series: 'tercet_volume_state{volume="under way", state="serving"}', values: 1x90}
      - {series: 'tercet_volume_scrub_due_timestamp_seconds{volume="standby"}', values: 0x90}
      - {series: 'tercet_volume_scrub_period_seconds{volume="standby"}', values: 600x90}
      - {series: 'tercet_volume_state{volume="standby", state="serving"}', values: 0x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TercetScrubOverdue", volume="overdue"}', value: 1}

  - name: unhealthy volumes and images that have no series, but not healthy ones
    interval: 1m
    input_series:
      - {series: 'tercet_volumes_omitted{instance="a", health="healthy"}', values: 9000x5}
      - {series: 'tercet_volumes_omitted{instance="a", health="degraded"}', values: 70x5}
      - {series: 'tercet_volumes_omitted{instance="a", health="down"}', values: 0x5}
      - {series: 'tercet_images_omitted{instance="h", health="degraded"}', values: 3x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TercetManyVolumesUnhealthy", instance="a", health="degraded"}', value: 1}
          - {labels: '{alertname="TercetManyVolumesUnhealthy", instance="h", health="degraded"}', value: 1}

  - name: a host that is away or lost, once for all relays, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'tercet_host_state{instance="a", host="away", state="away"}', values: 1x5}
      - {series: 'tercet_host_state{instance="b", host="away", state="away"}', values: 1x5}
      - {series: 'tercet_host_state{instance="a", host="away", state="lost"}', values: 0x5}
      - {series: 'tercet_host_state{instance="a", host="lost", state="lost"}', values: 1x5}
      - {series: 'tercet_host_state{instance="a", host="restarts", state="away"}', values: 0 0 0 0 1 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TercetHostAway", host="away"}', value: 1}
          - {labels: '{alertname="TercetHostLost", host="lost"}', value: 1}

  - name: healing that waits, but not healing that moves copies or bytes
    interval: 1m
    input_series:
      - {series: 'tercet_host_copies_to_move{job="1", host="waits"}', values: 7x40}
      - {series: 'tercet_host_copies_to_move{job="1", host="done"}', values: 0x40}
      - {series: 'tercet_host_copies_to_move{job="1", host="small copies"}', values: 100-1x40}
      - {series: 'tercet_replica_repair_copied_bytes_total{job="1"}', values: 5x40}
      - {series: 'tercet_host_copies_to_move{job="2", host="large copy"}', values: 1x40}
      - {series: 'tercet_replica_repair_copied_bytes_total{job="2"}', values: 0+1000x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TercetHealingWaits", job="1", host="waits"}', value: 1}

  - name: hosts that run out of space or of promises, but not a lost one
    interval: 1m
    input_series:
      - {series: 'tercet_host_state{host="full", state="up"}', values: 1x20}
      - {series: 'tercet_host_free_bytes{host="full"}', values: 5x20}
      - {series: 'tercet_host_capacity_bytes{host="full"}', values: 100x20}
      - {series: 'tercet_host_promised_bytes{host="full"}', values: 150x20}
      - {series: 'tercet_host_promised_limit_bytes{host="full"}', values: 200x20}
      - {series: 'tercet_host_state{host="promised", state="up"}', values: 1x20}
      - {series: 'tercet_host_free_bytes{host="promised"}', values: 50x20}
      - {series: 'tercet_host_capacity_bytes{host="promised"}', values: 100x20}
      - {series: 'tercet_host_promised_bytes{host="promised"}', values: 190x20}
      - {series: 'tercet_host_promised_limit_bytes{host="promised"}', values: 200x20}
      - {series: 'tercet_host_state{host="gone", state="up"}', values: 0x20}
      - {series: 'tercet_host_free_bytes{host="gone"}', values: 5x20}
      - {series: 'tercet_host_capacity_bytes{host="gone"}', values: 100x20}
      - {series: 'tercet_host_promised_bytes{host="gone"}', values: 190x20}
      - {series: 'tercet_host_promised_limit_bytes{host="gone"}', values: 200x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TercetHostNearlyFull", host="full"}', value: 1}
          - {labels: '{alertname="TercetHostOvercommitted", host="promised"}', value: 1}

  - name: a certificate with 13 days left, but not one with 15
    interval: 1m
    input_series:
      - {series: 'tercet_certificate_expiry_timestamp_seconds{key="tls_cert"}', values: 1123200x20}
      - {series: 'tercet_certificate_expiry_timestamp_seconds{key="etcd_ca"}', values: 1296000x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TercetCertificateExpiring", key="tls_cert"}', value: 1}
