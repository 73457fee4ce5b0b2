# For `promtool test rules`, with a sample each minute. Most cases list all alerts that fire, so they
# also show that the others stay quiet. Where the leader changes, pod a stops a minute before pod b starts.
rule_files: [../../charts/roundel/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a change of leader is no alarm, and the loss of both is
    interval: 1m
    input_series:
      - {series: 'roundel_leader{pod="a"}', values: 1x9 stale}
      - {series: 'roundel_leader{pod="b"}', values: 0x10 1x9 0x10 stale}
    promql_expr_test:
      - {eval_time: 10m, expr: &firing 'count by (alertname, horovodjob) (ALERTS{alertstate="firing"})'}
      - {eval_time: 20m, expr: *firing}
      - {eval_time: 27m, expr: *firing, exp_samples: &leaderless [{labels: '{alertname="RoundelHasNoLeader"}', value: 1}]}
      - {eval_time: 45m, expr: *firing, exp_samples: *leaderless}

  - name: the operator's troubles count once they last
    interval: 1m
    input_series:
      - &leader {series: 'roundel_leader{pod="b"}', values: 1x120}
      - {series: 'roundel_reconcile_duration_seconds_count{pod="b"}', values: 0+100x60}
      - {series: 'roundel_reconcile_errors_total{pod="b"}', values: 0+5x29 150+20x30}
      - {series: 'roundel_rendezvous_refusals_total{pod="b"}', values: 0x5 9x23 10+1x30}
      - {series: 'roundel_rendezvous_shed_total{pod="b"}', values: 0x5 9x23 10+1x30}
    promql_expr_test:
      - {eval_time: 25m, expr: *firing}
      - eval_time: 55m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RoundelReconcilesFail"}', value: 1}
          - {labels: '{alertname="RoundelRefusesAgents"}', value: 1}
          - {labels: '{alertname="RoundelShedsConnections"}', value: 1}

  - name: a wait and a failure outlast a change of leader, and end with the job
    interval: 1m
    input_series:
      - *leader
      - {series: 'roundel_job_phase{namespace="n", horovodjob="late", phase="Pending", pod="a"}', values: 1x19 stale}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="late", phase="Restarting", pod="b"}', values: _x21 1x19 stale}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="dead", phase="Failed", pod="a"}', values: 1x19 stale}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="dead", phase="Failed", pod="b"}', values: _x21 1x19 stale}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="idle", phase="Suspended", pod="b"}', values: 1x60}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: [&dead {labels: '{alertname="HorovodJobFailed", horovodjob="dead"}', value: 1}]}
      - {eval_time: 21m, expr: *firing, exp_samples: [*dead]}
      - {eval_time: 31m, expr: *firing, exp_samples: [*dead, {labels: '{alertname="HorovodJobWaits", horovodjob="late"}', value: 1}]}
      - {eval_time: 45m, expr: *firing}

  - name: failures add up across leaders, and old ones do not count again
    interval: 1m
    input_series:
      - *leader
      - {series: 'roundel_job_failures_total{namespace="n", horovodjob="shaky", pod="a"}', values: 0x9 1x9 stale}
      - {series: 'roundel_job_failures_total{namespace="n", horovodjob="shaky", pod="b"}', values: _x21 2x8 3x90}
      - {series: 'roundel_job_failures_total{namespace="n", horovodjob="healed", pod="a"}', values: 5x19 stale}
      - {series: 'roundel_job_failures_total{namespace="n", horovodjob="healed", pod="b"}', values: _x21 5x99}
      - {series: 'roundel_job_failures_total{namespace="n", horovodjob="done", pod="b"}', values: 0x9 4x110}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="done", phase="Complete", pod="b"}', values: _x10 1x110}
    promql_expr_test:
      - {eval_time: 25m, expr: *firing}
      - {eval_time: 75m, expr: *firing}
    alert_rule_test:
      - eval_time: 35m
        alertname: HorovodJobKeepsFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", horovodjob: shaky}
            exp_annotations:
              summary: n/shaky has failed 3 times in an hour.
              description: Its status.incidents has each failure, with the last lines of output.

  - name: only a running job that has taken steps can stand still
    interval: 1m
    input_series:
      - *leader
      - {series: 'roundel_job_phase{namespace="n", horovodjob="hung", phase="Running", pod="a"}', values: 1x19 stale}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="hung", phase="Running", pod="b"}', values: _x21 1x20}
      - {series: 'roundel_job_step{namespace="n", horovodjob="hung", pod="a"}', values: 7x19 stale}
      - {series: 'roundel_job_step{namespace="n", horovodjob="hung", pod="b"}', values: _x21 7x20}
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="hung", pod="a"}', values: 2x9 0x9 stale}
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="hung", pod="b"}', values: _x21 0x20}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="stepless", phase="Running", pod="b"}', values: 1x40}
      - {series: 'roundel_job_step{namespace="n", horovodjob="stepless", pod="b"}', values: 0x40}
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="stepless", pod="b"}', values: 0x40}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="paused", phase="Paused", pod="b"}', values: 1x40}
      - {series: 'roundel_job_step{namespace="n", horovodjob="paused", pod="b"}', values: 7x40}
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="paused", pod="b"}', values: 0x40}
    promql_expr_test:
      - {eval_time: 22m, expr: *firing}
      - {eval_time: 28m, expr: *firing, exp_samples: [{labels: '{alertname="HorovodJobTakesNoSteps", horovodjob="hung"}', value: 1}]}

  - name: goodput and checkpoints matter while a job takes steps
    interval: 1m
    input_series:
      - *leader
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="poor", pod="a"}', values: 2x49 stale}
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="poor", pod="b"}', values: _x51 2x40}
      - {series: 'roundel_job_goodput_ratio{namespace="n", horovodjob="poor", pod="a"}', values: 0.3x49 stale}
      - {series: 'roundel_job_goodput_ratio{namespace="n", horovodjob="poor", pod="b"}', values: _x51 0.3x40}
      - {series: 'roundel_job_checkpoint_timestamp_seconds{namespace="n", horovodjob="poor", pod="a"}', values: 0x49 stale}
      - {series: 'roundel_job_checkpoint_timestamp_seconds{namespace="n", horovodjob="poor", pod="b"}', values: _x51 0x40}
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="sound", pod="b"}', values: 2x90}
      - {series: 'roundel_job_goodput_ratio{namespace="n", horovodjob="sound", pod="b"}', values: 0.9x90}
      - {series: 'roundel_job_checkpoint_timestamp_seconds{namespace="n", horovodjob="sound", pod="b"}', values: 0+60x90}
      - {series: 'roundel_job_steps_per_second{namespace="n", horovodjob="done", pod="b"}', values: 0x90}
      - {series: 'roundel_job_goodput_ratio{namespace="n", horovodjob="done", pod="b"}', values: 0.3x90}
      - {series: 'roundel_job_checkpoint_timestamp_seconds{namespace="n", horovodjob="done", pod="b"}', values: 0x90}
    promql_expr_test:
      - {eval_time: 55m, expr: *firing}
      - eval_time: 80m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="HorovodJobGoodputIsLow", horovodjob="poor"}', value: 1}
          - {labels: '{alertname="HorovodJobCheckpointIsOld", horovodjob="poor"}', value: 1}

  - name: failing checkpoints need no earlier success, and one that a retry mends is no alarm
    interval: 1m
    input_series:
      - *leader
      - {series: 'roundel_job_checkpoint_failing{namespace="n", horovodjob="denied", pod="b"}', values: 1x20}
      - {series: 'roundel_job_checkpoint_failing{namespace="n", horovodjob="mended", pod="b"}', values: 0 1 0x18}
      - {series: 'roundel_job_checkpoint_failing{namespace="n", horovodjob="done", pod="b"}', values: 1x20}
      - {series: 'roundel_job_phase{namespace="n", horovodjob="done", phase="Complete", pod="b"}', values: 1x20}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: [{labels: '{alertname="HorovodJobCheckpointsFail", horovodjob="denied"}', value: 1}]}
