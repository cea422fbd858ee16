# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: collapsed acceptance, by the counts and by the tuner
    interval: 1m
    input_series:
      - {series: 'paceline_drafted_tokens_total{application="good",position="1"}', values: 0+100x20}
      - {series: 'paceline_accepted_tokens_total{application="good",position="1"}', values: 0+70x20}
      - {series: 'paceline_drafted_tokens_total{application="idle",position="1"}', values: 5+0x20}
      - {series: 'paceline_accepted_tokens_total{application="idle",position="1"}', values: 0+0x20}
      - {series: 'paceline_drafted_tokens_total{application="bad",position="1"}', values: 0+100x20}
      - {series: 'paceline_accepted_tokens_total{application="bad",position="1"}', values: 0+2x20}
      - {series: 'paceline_acceptance_collapsed{application="fallen"}', values: 1+0x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: PacelineAcceptanceCollapsed}
      - eval_time: 10m
        alertname: PacelineAcceptanceCollapsed
        exp_alerts:
          - exp_labels: {application: bad, severity: warning}
            exp_annotations: &collapsed
              summary: The target rejects most drafts. Answers are right, but slow.
          - exp_labels: {application: fallen, severity: warning}
            exp_annotations: *collapsed

  - name: a stalled engine, and not a long prefill
    interval: 1m
    input_series:
      - {series: 'paceline_engine_busy_seconds{application="prefill"}', values: 20+0x40}
      - {series: 'paceline_engine_up{application="prefill"}', values: 1+0x40}
      - {series: 'paceline_engine_busy_seconds{application="hung"}', values: 0+0x19 90 0+0x19}
      - series: 'paceline_last_engine_failure_timestamp_seconds{application="replaced"}'
        values: 0+0x18 1100+0x21
    alert_rule_test:
      - {eval_time: 15m, alertname: PacelineEngineStalled}
      - eval_time: 20m
        alertname: PacelineEngineStalled
        exp_alerts:
          - exp_labels: {application: hung, severity: critical}
            exp_annotations: &stalled
              summary: An engine has died, frozen, or spent over a minute on one step.
          - exp_labels: {application: replaced, severity: critical}
            exp_annotations: *stalled
      - {eval_time: 35m, alertname: PacelineEngineStalled}

  - name: a lost tuner, and not one that restarts
    interval: 1m
    input_series:
      - {series: 'paceline_tuner_up{application="restarted"}', values: 1 1 1 1 0 1 1}
      - {series: 'paceline_tuner_up{application="lost"}', values: 1 0 0 0 0 0 0}
      - {series: 'up{job="paceline"}', values: 1 1 1 0 0 0 0}
    alert_rule_test:
      - eval_time: 4m
        alertname: PacelineTunerLost
        exp_alerts:
          - exp_labels: {application: lost, severity: warning}
            exp_annotations:
              summary: The Autotuner is unreachable or failing, so K no longer follows the load.
      - {eval_time: 2m, alertname: PacelineDown}
      - eval_time: 5m
        alertname: PacelineDown
        exp_alerts:
          - exp_labels: {job: paceline, severity: critical}
            exp_annotations: {summary: No replica answers a scrape.}
