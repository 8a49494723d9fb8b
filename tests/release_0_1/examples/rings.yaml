model: {name: rings}
parallel: {pipeline: 2}
schedule: {microbatches: 4}
train: {steps: 100, batch_size: 60, threads: 1}
optimizer: {lr: 0.02}
