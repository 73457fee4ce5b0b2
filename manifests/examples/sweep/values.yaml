# Each pair is a trial. Adding a value starts its trials, and leaves the others as they are.
learningRates: ["0.0003", "0.001", "0.003"]
batchSizes: [32, 128]

steps: 2000
workers: 2
image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
