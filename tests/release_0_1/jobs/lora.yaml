model: {path: llama}
parallel: {pipeline: 2}
optimizer: {lr: 0.02}
checkpoint: {every: 3}
data: {path: corpus.txt, sequence_length: 16, cache: cache}
train: {steps: 6, batch_size: 4, threads: 1, device: cpu}
lora: {rank: 2, dropout: 0.1}
