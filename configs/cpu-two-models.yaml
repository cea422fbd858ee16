# Two small models behind one /v1, each with its own drafter and tuner. A request's `model` chooses.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: gateway
    route_prefix: /
    import_path: serve.app:gateway
    args:
      applications: [small, tiny]

  - name: small
    route_prefix: /small              # for its own /speculation, and `paceline top`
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

  - name: tiny
    route_prefix: /tiny
    import_path: serve.app:build
    args:
      target:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        accelerator: cpu
        engine_args:
          max_model_len: 4096
          enforce_eager: true
      drafter:
        method: lookup
