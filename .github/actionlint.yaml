self-hosted-runner:
  labels: [linux-mi325-8gpu-sglang, linux-mi35x-gpu-8]
