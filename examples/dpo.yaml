model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: pairs.jsonl}    # {"prompt": ..., "chosen": ..., "rejected": ...}
train: {objective: dpo}
dpo: {beta: 0.1}
optimizer: {lr: 1.0e-6}
