# google/gemma-4-26B-A4B-it with EAGLE-3. Not run on a GPU by Paceline: use `paceline verify`.
# Based on the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026). For its settings,
# delete the lines that end in `added`, and uncomment those that start with `study:`.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    args:
      target:
        model: google/gemma-4-26B-A4B-it
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 2
        engine_args:
          max_num_seqs: 1024
          language_model_only: true
          reasoning_parser: gemma4
          enable_auto_tool_choice: true
          tool_call_parser: gemma4
          max_num_batched_tokens: 16384
          # study: max_model_len: 32768
          # study: gpu_memory_utilization: 0.8
          # study: trust_remote_code: true
          # study: chat_template: /app/vllm/examples/tool_chat_template_gemma4.jinja
          # study: attention_backend: auto
      drafter:
        method: eagle3
        model: RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3
        num_speculative_tokens: 5  # the largest K published
