# google/gemma-4-31B-it with DSpark. Not run on a GPU by Paceline: use `paceline verify`.
# Based on the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026). For its settings,
# delete the lines that end in `added`, and uncomment those that start with `study:`.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: google/gemma-4-31B-it
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 2
        engine_args:
          max_num_seqs: 1024
          attention_backend: triton_attn
          language_model_only: true
          reasoning_parser: gemma4
          enable_auto_tool_choice: true
          tool_call_parser: gemma4
          max_num_batched_tokens: 16384
          # study: max_model_len: 32768
          # study: gpu_memory_utilization: 0.85
          # study: trust_remote_code: true
      drafter:
        method: dspark
        model: RedHatAI/gemma-4-31B-it-speculator.dspark
        num_speculative_tokens: 7  # the published best K
        speculative_args:
          attention_backend: triton_attn
