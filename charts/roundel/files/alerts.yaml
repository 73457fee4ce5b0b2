# Only the leader exports a job's metrics, so a change of leader moves them to another pod, after a gap.
# `max by` hides the move. `max_over_time` bridges the gap, which would otherwise reset each `for`.
groups:
  - name: roundel-operator
    rules:
      - alert: RoundelHasNoLeader
        expr: absent(roundel_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Roundel operator leads, or Prometheus does not scrape it.
          description: Jobs train on, but none starts, resizes or recovers. Look at the operator's pods and logs.

      - alert: RoundelReconcilesFail
        expr: |
          sum(rate(roundel_reconcile_errors_total[5m]))
            / sum(rate(roundel_reconcile_duration_seconds_count[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Roundel operator keeps failing to reconcile jobs.
          description: "{{ $value | humanizePercentage }} of its passes fail. The leader's log has the errors."

      - alert: RoundelRefusesAgents
        expr: sum(rate(roundel_rendezvous_refusals_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Roundel operator keeps turning agents away.
          description: A refused worker cannot join its job. The worker's log has the reason.

      - alert: RoundelShedsConnections
        expr: sum(rate(roundel_rendezvous_shed_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Roundel operator keeps dropping connections that are over a limit.
          description: Workers may be slow to join. Find what connects to the rendezvous port so often.

  - name: roundel-jobs
    rules:
      - alert: HorovodJobFailed
        expr: max by (namespace, horovodjob) (max_over_time(roundel_job_phase{phase="Failed"}[2m]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.horovodjob }} has failed."
          description: Its status.message names the rank that failed first. Delete the job to end this alert.

      - alert: HorovodJobWaits
        expr: max by (namespace, horovodjob) (max_over_time(roundel_job_phase{phase=~"Pending|Restarting"}[2m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.horovodjob }} has been pending or restarting for 30 minutes."
          description: Its Ready condition gives the cause.

      # Not increase(), which would miss what happened between one leader's last sample and the next one's first.
      - alert: HorovodJobKeepsFailing
        expr: |
          max by (namespace, horovodjob) (max_over_time(roundel_job_failures_total[2m]))
            - min by (namespace, horovodjob) (min_over_time(roundel_job_failures_total[1h])) >= 3
          unless on (namespace, horovodjob) max_over_time(roundel_job_phase{phase=~"Complete|Failed"}[2m])
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.horovodjob }} has failed {{ $value }} times in an hour."
          description: Its status.incidents has each failure, with the last lines of output.

      # A script with neither a DistributedOptimizer nor commits stays at step 0.
      - alert: HorovodJobTakesNoSteps
        expr: |
          max by (namespace, horovodjob) (max_over_time(roundel_job_steps_per_second[2m])) == 0
          and on (namespace, horovodjob) max_over_time(roundel_job_step[2m]) > 0
          and on (namespace, horovodjob) max_over_time(roundel_job_phase{phase="Running"}[2m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.horovodjob }} runs, but has taken no step for 15 minutes."
          description: Look at its Ready condition, and at the log of rank 0.

      - alert: HorovodJobGoodputIsLow
        expr: |
          max by (namespace, horovodjob) (max_over_time(roundel_job_goodput_ratio[2m])) < 0.5
          and on (namespace, horovodjob) max_over_time(roundel_job_steps_per_second[2m]) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.horovodjob }} has a goodput of {{ $value | humanizePercentage }}."
          description: Most of its time has gone into waiting, or into steps that were lost. Its Events show why.

      # A single failure shows for 2 minutes, so it takes a failed retry to fire.
      - alert: HorovodJobCheckpointsFail
        expr: |
          max by (namespace, horovodjob) (max_over_time(roundel_job_checkpoint_failing[2m])) == 1
          unless on (namespace, horovodjob) max_over_time(roundel_job_phase{phase=~"Complete|Failed"}[2m])
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.horovodjob }} cannot save or read its checkpoints."
          description: Its Checkpointed condition gives the cause.

      - alert: HorovodJobCheckpointIsOld
        expr: |
          time() - max by (namespace, horovodjob) (max_over_time(roundel_job_checkpoint_timestamp_seconds[2m])) > 3600
          and on (namespace, horovodjob) max_over_time(roundel_job_steps_per_second[2m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.horovodjob }} trains, but last saved {{ $value | humanizeDuration }} ago."
          description: Its Checkpointed condition gives the cause.
