# google/gemma-4-31B-it with DSpark. Not run on a GPU by Paceline: use `paceline verify`.
# Settings from the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026).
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
          trust_remote_code: true
          attention_backend: triton_attn
          language_model_only: true
          reasoning_parser: gemma4
          enable_auto_tool_choice: true
          tool_call_parser: gemma4
          max_num_batched_tokens: 16384
          max_model_len: 32768
          gpu_memory_utilization: 0.85
      drafter:
        method: dspark
        model: RedHatAI/gemma-4-31B-it-speculator.dspark
        num_speculative_tokens: 7  # the published best K
        speculative_args:
          attention_backend: triton_attn
