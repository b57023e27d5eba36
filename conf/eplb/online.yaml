# Starts as static does, and rebalances while serving.
defaults:
  - static
  - _self_

name: online
layer_updates_per_iter: 2  # layers that switch to a new placement in one step
window_tokens: 16384       # the mean age of the load that it follows
