# moonshotai/Kimi-K2.5 with EAGLE-3. Not run on a GPU by Paceline: use `paceline verify`.
# Based on the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026). For its settings,
# delete the lines that end in `added`, and uncomment those that start with `study:`.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    runtime_env:
      env_vars:
        VLLM_ROCM_USE_AITER: '1'
        VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT4  # lossy; NONE is exact
    args:
      target:
        model: moonshotai/Kimi-K2.5
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 4
        engine_args:
          max_num_seqs: 1024
          trust_remote_code: true
          language_model_only: true
          reasoning_parser: kimi_k2
          enable_auto_tool_choice: true
          tool_call_parser: kimi_k2
          # study: attention_backend: auto
      drafter:
        method: eagle3
        model: lightseekorg/kimi-k2.5-eagle3-mla
        num_speculative_tokens: 4  # the largest K published
