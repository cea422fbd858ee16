# A quick start on any CPU: under 1 GB to download, and nothing to compile.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: HuggingFaceTB/SmolLM2-360M-Instruct
        accelerator: cpu
        engine_args:
          max_model_len: 4096
          enforce_eager: true
      drafter:
        method: draft_model
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        num_speculative_tokens: 3
