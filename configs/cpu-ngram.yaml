# Speculation without a second model. It pays when answers quote the prompt, as edits do.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        accelerator: cpu
        engine_args:
          max_model_len: 4096
          enforce_eager: true
      drafter:
        method: ngram
        num_speculative_tokens: 7
        speculative_args: {prompt_lookup_min: 2, prompt_lookup_max: 4}
