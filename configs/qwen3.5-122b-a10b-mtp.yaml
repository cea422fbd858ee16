# Qwen/Qwen3.5-122B-A10B with native MTP. Not run on a GPU by Paceline: use `paceline verify`.
# Settings from the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026).
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: Qwen/Qwen3.5-122B-A10B
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 4
        engine_args:
          max_num_seqs: 256  # each request of a hybrid model holds 1 + the largest K states
          trust_remote_code: true
          max_num_batched_tokens: 32768
      drafter:
        method: mtp
        num_speculative_tokens: 7  # the largest K published
