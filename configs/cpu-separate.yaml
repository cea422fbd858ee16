# SmolLM2-1.7B on half of this machine's cores, and its drafter on the other half.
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

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: HuggingFaceTB/SmolLM2-1.7B-Instruct
        accelerator: cpu
        engine_args: {max_model_len: 4096}
      drafter:
        method: draft_model
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        num_speculative_tokens: 7
        placement: separate
