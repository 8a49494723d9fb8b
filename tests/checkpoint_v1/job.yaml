model: {path: gpt, init: random, dropout: 0}
data: {path: corpus.txt, tokenizer: bytes, sequence_length: 4}
train: {steps: 6, batch_size: 4, threads: 1, device: cpu}
optimizer: {lr: 0.05, warmup_steps: 5}
