# Qwen/Qwen3-8B with DFlash. Not run on a GPU by Paceline: use `paceline verify`.
# Settings from the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026).
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: Qwen/Qwen3-8B
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 1
        engine_args:
          max_num_seqs: 1024
          trust_remote_code: true
          max_num_batched_tokens: 16384
          max_model_len: 4096
          gpu_memory_utilization: 0.85
      drafter:
        method: dflash
        model: z-lab/Qwen3-8B-DFlash-b16
        num_speculative_tokens: 11  # the published best K
