groups:
  - name: paceline
    rules:
      # The tuner sees a fall from the drafter's own best. The counts also work with tuning off.
      - alert: PacelineAcceptanceCollapsed
        expr: |
          max by (application) (paceline_acceptance_collapsed) == 1
          or
          sum by (application) (rate(paceline_accepted_tokens_total{position="1"}[5m]))
            / sum by (application) (rate(paceline_drafted_tokens_total{position="1"}[5m])) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The target rejects most drafts. Answers are right, but slow.

      # A frozen engine is replaced within a scrape or two, so its successor tells of it.
      - alert: PacelineEngineStalled
        expr: |
          min by (application) (paceline_engine_up) == 0
          or max by (application) (paceline_engine_busy_seconds) > 60
          or time() - max by (application) (paceline_last_engine_failure_timestamp_seconds) < 600
        labels: {severity: critical}
        annotations:
          summary: An engine has died, frozen, or spent over a minute on one step.

      - alert: PacelineTunerLost
        expr: min by (application) (paceline_tuner_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The Autotuner is unreachable or failing, so K no longer follows the load.

      - alert: PacelineDown
        expr: up{job="paceline"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica answers a scrape.
