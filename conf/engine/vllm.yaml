# Read against vLLM 0.36.0, and never run.
name: vllm
preset:
  command:
    - vllm
    - serve
    - "{{ checkpoint }}"
    - --host=127.0.0.1
    - --port={{ port }}
    - --served-model-name={{ name }}
    - --generation-config=vllm # or the checkpoint's sampling defaults, such as a penalty, would apply
    - --tensor-parallel-size={{ engine.tp }}
    - --data-parallel-size={{ dp }}
    - "{% if engine.ep > 1 %} --enable-expert-parallel {% endif %}"
    - --max-model-len={{ engine.max_length }}
    - --max-num-seqs={{ engine.max_sequences }}
    - --max-num-batched-tokens={{ engine.max_step_tokens }}
    - "{% if engine.tuned %} --moe-backend=triton {% endif %}"
    - "{% if placement %} --enable-eplb {% endif %}"
    - >-
      {% if placement %} --eplb-config={"num_redundant_experts": {{ slots - moe.experts }}} {% endif %}
  env:
    VLLM_TUNED_CONFIG_FOLDER: "{{ engine.tuned or '' }}"
    VLLM_API_KEY: "" # we send no key to a server that we start
    VLLM_NO_USAGE_STATS: "1"
  all_tokens: 0
  refusals:
    - "{% if engine.device != 'cuda' %} it needs GPUs, and engine.device=auto or cuda {% endif %}"
    - "{% if engine.ep not in (1, ranks) %} engine.ep must be 1, or all {{ ranks }} ranks {% endif %}"
    - >-
      {% if engine.max_step_tokens < engine.max_sequences %}
      engine.max_step_tokens must be at least engine.max_sequences {% endif %}
    - >-
      {% if formats.projection == 'fp8' and engine.tp > 1 and (dp == 1 or engine.ep == 1)
        and moe.shared_width % (128 * engine.tp) %}
      engine.tp={{ engine.tp }} would cut through the FP8 blocks of the shared expert {% endif %}
    - >-
      {% if placement and (eplb.placement or eplb.load or eplb.nodes > 1 or not eplb.layer_updates_per_iter) %}
      it takes no placement for this family. Use eplb=none, or eplb=online without a file or nodes {% endif %}
    - >-
      {% if placement and (not family.startswith(('qwen3', 'deepseek')) or formats.expert not in ('bf16', 'fp8', 'nvfp4')) %}
      it rebalances only Qwen and DeepSeek in bf16, fp8 or nvfp4. Use eplb=none {% endif %}
    - "{% if placement and engine.ep == 1 %} EPLB needs engine.ep above 1 {% endif %}"
    - >-
      {% if engine.tuned and formats.expert not in ('bf16', 'fp8') %}
      it reads tuned files for bf16 and fp8 experts, not for {{ formats.expert }} {% endif %}
    - >-
      {% set file = 'E=%d,N=%d,device_name=%s%s.json' % (
        (slots / engine.ep) | round(0, 'ceil'), moe.width * engine.ep // ranks,
        'NVIDIA_H200' if 'H200' in gpu.split('_') else gpu,
        ',dtype=fp8_w8a8,block_shape=[128,128]' if formats.expert == 'fp8' else '') %}
      {% if engine.tuned and not tuned_keys(file) %} engine.tuned has no {{ file }} {% endif %}
