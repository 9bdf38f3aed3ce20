# Prometheus alerts for tercet. TercetDown expects the scrape job to be named `tercet`.
groups:
  - name: tercet
    rules:
      - alert: TercetDown
        expr: up{job="tercet"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Run `tercet status` and `tercet events` there, and read its log.

      - alert: TercetVolumeDown
        expr: tercet_volume_available == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.volume }} is not served on {{ $labels.instance }}"
          description: Its clients wait or fail. `tercet status` says why.

      # With one or two members, it never could take a failure.
      - alert: TercetVolumeAtRisk
        expr: >
          tercet_volume_failures_tolerated == 0
          and tercet_volume_members > 2
          and tercet_volume_available == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "One more failure stops {{ $labels.volume }}"
          description: Bring its absent members back, or use `tercet member replace`.

      - alert: TercetVolumeDegraded
        expr: >
          tercet_volume_current_members < tercet_volume_members
          and tercet_volume_available == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value }} members of {{ $labels.volume }} are current"
          description: "`tercet status` says which are not, and why."

      # A busy replica always lacks the writes in flight, so its lag is set against its own pace.
      - alert: TercetReplicaLagging
        expr: >
          tercet_replica_lag_writes > rate(tercet_replica_write_latency_seconds_count[5m])
          and tercet_replica_member == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} lacks {{ $value }} writes of {{ $labels.volume }}"
          description: Clients do not notice while a majority answers. Check its disk and its link.

      - alert: TercetReplicaStalled
        expr: tercet_replica_oldest_write_age_seconds > 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has stopped applying writes of {{ $labels.volume }}"
          description: Its disk or its host may be hung.

      - alert: TercetReplicaSlow
        expr: >
          rate(tercet_replica_write_latency_seconds_sum[5m])
            / rate(tercet_replica_write_latency_seconds_count[5m]) > 0.005
          > ignoring (replica) group_left ()
          10 * min without (replica) (
            rate(tercet_replica_write_latency_seconds_sum[5m])
              / rate(tercet_replica_write_latency_seconds_count[5m])
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} is ten times slower than another replica of {{ $labels.volume }}"
          description: Clients get its latency as soon as the majority needs it.

      - alert: TercetReplicaFlapping
        expr: increase(tercet_replica_disconnections_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} keeps dropping out of {{ $labels.volume }}"
          description: "`tercet events` gives the cause of each time."

      - alert: TercetRepairStuck
        expr: >
          rate(tercet_replica_repair_copied_bytes_total[5m]) == 0
          and changes(tercet_replica_repair_remaining_bytes[5m]) == 0
          and ignoring (state) tercet_replica_state{state="repairing"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The repair of {{ $labels.replica }} for {{ $labels.volume }} makes no progress"
          description: Check its disk, and those of the current replicas.

      - alert: TercetDataLost
        expr: tercet_volume_lost_bytes > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} bytes of {{ $labels.volume }} have no good copy"
          description: Reads of them fail. `tercet status` lists the ranges.

      # A count that is above 0 at its first scrape has risen too, which `increase` does not see.
      - alert: TercetBadBlocks
        expr: >
          increase(tercet_replica_bad_blocks_total[1h]) > 0
          or (tercet_replica_bad_blocks_total > 0 unless tercet_replica_bad_blocks_total offset 1h)
          or tercet_replica_damaged_blocks > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has had bad blocks of {{ $labels.volume }}"
          description: "`tercet events` says whether they were mended. Check its disk."

      - alert: TercetSnapshotsDamaged
        expr: tercet_replica_lost_snapshot_blocks > 0 or tercet_replica_lost_snapshots == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has lost some of the snapshots of {{ $labels.volume }}"
          description: "`tercet status` says what is lost, and what to do."

      - alert: TercetSnapshotScheduleFails
        expr: tercet_volume_snapshot_schedule_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The schedule of {{ $labels.volume }} cannot take or delete a snapshot"
          description: "`tercet status` gives the cause."

      - alert: TercetMirrorLate
        expr: max by (job, volume, side) (tercet_mirror_lag_seconds > tercet_mirror_max_lag_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The mirror of {{ $labels.volume }} is {{ $value | humanizeDuration }} behind"
          description: The loss of the source's site would cost those writes. `tercet mirror status` at the source says why.

      - alert: TercetImageChanged
        expr: >
          increase(tercet_replica_image_changes_total[1h]) > 0
          or (tercet_replica_image_changes_total > 0 unless tercet_replica_image_changes_total offset 1h)
          or max without (reason) (tercet_replica_needs_check{reason="changed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "Another program may have written to the image of {{ $labels.volume }} on {{ $labels.replica }}"
          description: The relay checks and mends it. Find that program, and stop it.

      - alert: TercetImageFault
        expr: tercet_image_fault == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.path }} is missing, or its disk fails"
          description: Run `tercet status` on that host.

      - alert: TercetReplicaWentBack
        expr: >
          increase(tercet_replica_rollbacks_total[1h]) > 0
          or (tercet_replica_rollbacks_total > 0 unless tercet_replica_rollbacks_total offset 1h)
          or tercet_replica_went_back == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has gone back in time, and forgotten writes of {{ $labels.volume }}"
          description: It does not count until it is repaired. Find out what restored it.

      - alert: TercetReplicaForked
        expr: tercet_replica_forked == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.replica }} holds flushed writes that {{ $labels.volume }} has lost"
          description: Save its image, and then replace it.

      # A device, or a disk with room for all that it has promised, cannot be filled by its volumes.
      - alert: TercetDiskNearlyFull
        expr: >
          (
            tercet_replica_free_bytes < 0.1 * tercet_replica_capacity_bytes
            or predict_linear(tercet_replica_free_bytes[1h], 4 * 3600) < 0
          )
          and tercet_replica_free_bytes < tercet_replica_promised_bytes - tercet_replica_used_bytes
          unless tercet_replica_full == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.replica }} is running out of space for {{ $labels.volume }}"
          description: Trim, delete a volume or a snapshot, or enlarge the disk, before writes have to wait.

      - alert: TercetDiskFull
        expr: tercet_replica_full == 1
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.replica }} is full for {{ $labels.volume }}"
          description: Writes that need space may wait or fail. Trim, delete a volume or a snapshot, or enlarge the disk.

      - alert: TercetScrubOverdue
        expr: >
          time() - tercet_volume_scrub_due_timestamp_seconds > tercet_volume_scrub_period_seconds
          and ignoring (state) tercet_volume_state{state="serving"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The scrub of {{ $labels.volume }} is a whole period late"
          description: A repair may hold it up, or `scrub_rate` or `repair_rate` may be too low.

      # Beyond 1,024 volumes, the alerts above see only those that have series of their own.
      - alert: TercetManyVolumesUnhealthy
        expr: tercet_volumes_omitted{health!="healthy"} > 0 or tercet_images_omitted{health!="healthy"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} more volumes or images are {{ $labels.health }} than have alerts of their own"
          description: "`tercet status --unhealthy --all` on {{ $labels.instance }} lists them."

      # Every relay reports every host, so these rules take the instance out.
      - alert: TercetHostAway
        expr: max by (job, host, zone) (tercet_host_state{state="away"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The host {{ $labels.host }} is away"
          description: Its copies are rebuilt elsewhere unless it is back within `rebuild_after`.

      - alert: TercetHostLost
        expr: max by (job, host, zone) (tercet_host_state{state="lost"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "The host {{ $labels.host }} is lost"
          description: Its copies are rebuilt elsewhere. Bring it back, or run `tercet host remove`.

      # One large copy may take longer than this, so bytes that a repair copies count as progress too.
      - alert: TercetHealingWaits
        expr: >
          max by (job, host, zone) (
            tercet_host_copies_to_move > 0 and changes(tercet_host_copies_to_move[15m]) == 0
          )
          unless on (job) rate(tercet_replica_repair_copied_bytes_total[15m]) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} copies of {{ $labels.host }} wait to be rebuilt or moved"
          description: "`tercet status` says why: no host has room, or too many are away."

      - alert: TercetHostNearlyFull
        expr: >
          max by (job, host, zone) (
            tercet_host_free_bytes < 0.1 * tercet_host_capacity_bytes
            and ignoring (state) tercet_host_state{state="up"} == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The host {{ $labels.host }} has under 10% of its disk free"
          description: Add a host and run `tercet rebalance`, trim, or delete a volume.

      - alert: TercetHostOvercommitted
        expr: >
          max by (job, host, zone) (
            tercet_host_promised_bytes / (tercet_host_promised_limit_bytes > 0) > 0.9
            and ignoring (state) tercet_host_state{state="up"} == 1
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The host {{ $labels.host }} has promised {{ $value | humanizePercentage }} of its limit"
          description: It will soon take no new copy, also from a lost host. Add a host and run `tercet rebalance`.

      - alert: TercetEtcdUnreachable
        expr: tercet_etcd_unreachable == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd"
          description: Volumes go on, but cannot fail over. `tercet status` says why.

      - alert: TercetCertificateExpiring
        expr: tercet_certificate_expiry_timestamp_seconds - time() < 14 * 24 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.key }} of {{ $labels.instance }} expires within 14 days"
          description: Peers will then refuse it. Replace the file, and run `tercet reload`.

      - alert: TercetCoreSaturated
        expr: rate(tercet_core_time_seconds_total{mode="busy"}[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Core {{ $labels.core }} of {{ $labels.instance }} is over 90% busy"
          description: Give the process more cores, and spread its volumes over them.
