# Read against snapshots of TensorRT-LLM's repository, and never run. It has no tuned MoE files.
name: trtllm
preset:
  command:
    - trtllm-serve
    - serve
    - "{{ checkpoint }}"
    - --host=127.0.0.1
    - --port={{ port }}
    - --served_model_name={{ name }}
    - --tp_size={{ ranks }} # its name for all the ranks
    - "{% if dp > 1 %} --enable_attention_dp {% endif %}"
    - --ep_size={{ engine.ep }}
    - --max_seq_len={{ engine.max_length }}
    - --max_batch_size={{ engine.max_sequences }}
    - --max_num_tokens={{ engine.max_step_tokens }}
    - --enable_chunked_prefill # or a prompt would have to fit in one step
    - --no-telemetry
    - "{% if placement %} --config={{ folder }}/trtllm.yaml {% endif %}"
  files:
    # The placement's own layer_updates_per_iter turns rebalancing on.
    trtllm.yaml: >-
      {% if placement %} moe_config: {load_balancer: {{ (placement ~ '/placement.yaml') | tojson }}} {% endif %}
  all_tokens: 0
  refusals:
    - "{% if engine.device != 'cuda' %} it needs GPUs, and engine.device=auto or cuda {% endif %}"
    - "{% if family == 'granitemoe' %} it has no Granite MoE {% endif %}"
    - >-
      {% if family.startswith('qwen3') and formats.expert == 'mxfp4' %}
      its Qwen loaders have no rule for the tensors of mxfp4 experts {% endif %}
    - "{% if engine.tp not in (1, ranks) %} engine.tp must be 1, or all {{ ranks }} ranks {% endif %}"
    - >-
      {% if placement and (dp == 1 or engine.ep != ranks) %}
      a placement needs several ranks, engine.tp=1, and engine.ep equal to the ranks {% endif %}
