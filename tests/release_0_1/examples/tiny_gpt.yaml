# Trains a small GPT-2 from scratch on two workers. Paths start at this file's folder.
model:
  path: tiny_gpt/
  init: random
data:
  path: tiny_gpt/corpus.txt
  tokenizer: bytes
  sequence_length: 64
parallel:
  pipeline: 2
schedule:
  microbatches: 8
train:
  steps: 200
  batch_size: 16
  device: cpu  # so that it also runs on a machine with a single GPU
optimizer:
  lr: 3e-3
  warmup_steps: 20
  lr_schedule: cosine
