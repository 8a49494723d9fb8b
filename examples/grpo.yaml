# The job that examples/python/grpo.py drives. Start it with `sluice run --serve`.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 8}
data: {sequence_length: 64}
parallel: {pipeline: 2}
schedule: {microbatches: 4}
train: {batch_size: 32}
optimizer: {lr: 5.0e-4}
