# Read against SGLang 1.0.1, and never run.
name: sglang
preset:
  command:
    - sglang
    - serve
    - --model-path={{ checkpoint }}
    - --host=127.0.0.1
    - --port={{ port }}
    - --served-model-name={{ name }}
    - --sampling-defaults=openai # not the checkpoint's
    - --tp-size={{ ranks }} # its name for all the ranks
    - --attn-dp-size={{ dp }}
    - --ep-size={{ engine.ep }}
    - --context-length={{ engine.max_length }}
    # It divides these two among the attention groups.
    - --max-running-requests={{ engine.max_sequences * dp }}
    - --chunked-prefill-size={{ engine.max_step_tokens * dp }}
    - "{% if engine.tuned %} --moe-runner-backend=triton {% endif %}"
    # As one more routed expert, it would change the name of the file.
    - "{% if engine.tuned and moe.shared_width %} --disable-shared-experts-fusion {% endif %}"
    - "{% if placement %} --init-expert-location={{ placement }}/placement_sglang.json {% endif %}"
    - "{% if placement %} --ep-num-redundant-experts={{ slots - moe.experts }} {% endif %}"
    - "{% if eplb.layer_updates_per_iter %} --enable-eplb {% endif %}"
    - >-
      {% if eplb.layer_updates_per_iter %}
      --eplb-rebalance-layers-per-chunk={{ eplb.layer_updates_per_iter }} {% endif %}
  env:
    SGLANG_MOE_CONFIG_DIR: "{{ engine.tuned or '' }}"
  all_tokens: -1
  refusals:
    - "{% if engine.device != 'cuda' %} it needs GPUs, and engine.device=auto or cuda {% endif %}"
    - "{% if ':' in name %} it takes no colon in a model's name {% endif %}"
    - >-
      {% if (family, formats.expert) == ('granitemoe', 'fp8')
        or family.startswith('qwen3') and formats.expert == 'mxfp4' %}
      it cannot load {{ family }} with {{ formats.expert }} experts {% endif %}
    - >-
      {% if family == 'granitemoe' and dp > 1 %}
      its Granite has no data-parallel attention. Use engine.tp={{ ranks }} {% endif %}
    - >-
      {% if slots % engine.ep %}
      engine.ep={{ engine.ep }} must divide the {{ slots }} experts {% endif %}
    - >-
      {% if formats.projection == 'fp8' and ranks > 1 and moe.shared_width % (128 * ranks) %}
      ranks={{ ranks }} would cut through the FP8 blocks of the shared expert {% endif %}
    - >-
      {% if placement and not family.startswith(('qwen3', 'deepseek')) %}
      it loads only Qwen and DeepSeek into a placement. Use eplb=none {% endif %}
    - >-
      {% if placement and (ranks == 1 or engine.ep != ranks) %}
      a placement needs several ranks, and engine.ep equal to them {% endif %}
    - >-
      {% if engine.tuned and formats.expert not in ('bf16', 'fp8') %}
      it reads tuned files for bf16 and fp8 experts, not for {{ formats.expert }} {% endif %}
    - >-
      {% set file = 'configs/triton_*/E=%d,N=%d,device_name=%s%s.json' % (
        slots // engine.ep, moe.width * engine.ep // ranks, gpu,
        ',dtype=fp8_w8a8,block_shape=[128, 128]' if formats.expert == 'fp8' else '') %}
      {% if engine.tuned and not tuned_keys(file) %} engine.tuned has no {{ file }}
      {% elif 'triton_version' in tuned_keys(file) %} it cannot read the key triton_version in {{ file }}
      {% endif %}
