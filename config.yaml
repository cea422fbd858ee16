# A plain Ray Serve config: `paceline run config.yaml` or `serve run config.yaml`.
http_options: {host: 127.0.0.1, port: 8000}

# On a few cores, whatever Ray does in the background is taken from the model, so it does less.
# Leave this out on a GPU cluster.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "1"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_task_events_report_interval_ms: "0"
      # A dead proxy is then replaced in seconds.
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: cluster.ray_internals:watch_proxies

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: HuggingFaceTB/SmolLM2-1.7B-Instruct
        accelerator: cpu              # or MI355X, MI300X
        tensor_parallel_size: 1
        replicas: 1
        engine_args:                  # any `vllm serve` option
          max_model_len: 4096
      drafter:                        # leave it out for no speculation
        method: draft_model           # or mtp, eagle3, dflash, dspark, lookup
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        num_speculative_tokens: 7     # the largest K
        lookup:
          history: shared             # for one person; with more users, use `salted`
      autotune:
        enabled: true
