model: {path: llama}
parallel: {pipeline: 2}
optimizer: {lr: 0.02}
checkpoint: {every: 3}
data: {path: chat.jsonl, cache: cache}
train: {steps: 6, batch_size: 4, threads: 1, device: cpu}
