# Qwen/Qwen3.5-27B with DFlash. Not run on a GPU by Paceline: use `paceline verify`.
# Settings from the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026).
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: Qwen/Qwen3.5-27B
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 2
        engine_args:
          max_num_seqs: 256  # each request of a hybrid model holds 1 + the largest K states
          trust_remote_code: true
          max_num_batched_tokens: 32768
      drafter:
        method: dflash
        model: z-lab/Qwen3.5-27B-DFlash
        num_speculative_tokens: 7  # the published best K
