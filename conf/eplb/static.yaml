# Experts are placed once, by their load, and the busiest get replicas.
name: static
slots: null  # in a layer, over all ranks; null is an eighth more than the experts
load: null   # a JSON file with SGLang's `logical_count`; null plans from `record`
