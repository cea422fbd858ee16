# Qwen/Qwen3-8B with DFlash. Not run on a GPU by Paceline: use `paceline verify`.
# Based on the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026). For its settings,
# delete the lines that end in `added`, and uncomment those that start with `study:`.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    runtime_env: {env_vars: {VLLM_ROCM_USE_AITER: '1'}}  # added
    args:
      target:
        model: Qwen/Qwen3-8B
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 1
        engine_args:
          max_num_seqs: 1024
          max_num_batched_tokens: 16384
          reasoning_parser: qwen3  # added
          enable_auto_tool_choice: true  # added
          tool_call_parser: hermes  # added
          # study: max_model_len: 4096
          # study: gpu_memory_utilization: 0.85
          # study: trust_remote_code: true
          # study: attention_backend: auto
      drafter:
        method: dflash
        model: z-lab/Qwen3-8B-DFlash-b16
        num_speculative_tokens: 11  # the published best K
