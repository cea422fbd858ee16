# Three 70B targets on six GPUs of one node, and two 1B drafters that share a seventh.
# Not run on a GPU by Paceline: use `paceline verify`. The models are gated, so set HF_TOKEN.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    runtime_env: {env_vars: {VLLM_ROCM_USE_AITER: '1'}}
    args:
      target:
        model: meta-llama/Llama-3.3-70B-Instruct
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 2
        replicas: 3
        engine_args:
          max_num_seqs: 1024
          enable_auto_tool_choice: true
          tool_call_parser: llama3_json
      drafter:
        method: draft_model
        model: meta-llama/Llama-3.2-1B-Instruct
        num_speculative_tokens: 7
        placement: separate
        replicas: 2
        num_gpus: 0.5
