# Qwen/Qwen3.5-27B with native MTP. Not run on a GPU by Paceline: use `paceline verify`.
# Based on the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026). For its settings,
# delete the lines that end in `added`, and uncomment those that start with `study:`.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    runtime_env: {env_vars: {VLLM_ROCM_USE_AITER: '1'}}  # added
    args:
      target:
        model: Qwen/Qwen3.5-27B
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 2
        engine_args:
          max_num_seqs: 256  # each request of a hybrid model holds 1 + the largest K states; added
          max_num_batched_tokens: 32768
          reasoning_parser: qwen3  # added
          enable_auto_tool_choice: true  # added
          tool_call_parser: qwen3_xml  # added
          # study: trust_remote_code: true
          # study: max_num_seqs: 1024
          # study: attention_backend: auto
      drafter:
        method: mtp
        num_speculative_tokens: 7  # the largest K published
