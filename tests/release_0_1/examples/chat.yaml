# Teaches a small chat model to answer like a lock keeper. The model, 270 MB, is downloaded on first use.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: chat.jsonl}
eval: {fraction: 0.1}
parallel: {pipeline: 2}
train: {epochs: 2, batch_size: 4}
optimizer: {lr: 1e-4}
