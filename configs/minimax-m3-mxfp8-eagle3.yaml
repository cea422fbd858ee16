# MiniMaxAI/MiniMax-M3-MXFP8 with EAGLE-3. Not run on a GPU by Paceline: use `paceline verify`.
# Based on the vLLM blog's study on AMD GPUs (AMD and Embedded LLM, August 2026). For its settings,
# delete the lines that end in `added`, and uncomment those that start with `study:`.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: chat
    import_path: serve.app:build
    runtime_env:
      env_vars:
        VLLM_ROCM_USE_AITER: '1'
        VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: '1'
        VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT4  # lossy; NONE is exact
        VLLM_USE_BREAKABLE_CUDAGRAPH: '0'
        VLLM_ROCM_USE_AITER_MOE: '1'
    args:
      target:
        model: MiniMaxAI/MiniMax-M3-MXFP8
        accelerator: MI355X  # or MI300X
        tensor_parallel_size: 8
        engine_args:
          max_num_seqs: 1024
          block_size: 128
          attention_config.indexer_kv_dtype: fp8
          linear_backend: emulation
          attention_backend: TRITON_ATTN
          language_model_only: true
          reasoning_parser: minimax_m3
          enable_auto_tool_choice: true
          tool_call_parser: minimax_m3
      drafter:
        method: eagle3
        model: Inferact/MiniMax-M3-EAGLE3
        num_speculative_tokens: 5  # the largest K published
        speculative_args:
          attention_backend: TRITON_ATTN
