# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
x-gpu: &gpu
  build:
    args: &gpu-args
      TORCH: torch==${TORCH_VERSION:-2.16.0}
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-} # Empty is PyPI, whose Linux build of torch has CUDA.
      PACKAGES: gcc libc6-dev # Triton compiles its launchers at start.
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

# A GPU that cannot be used is an error here, and not a reason to use the CPU.
services:
  mocodad:
    <<: *gpu
    environment:
      MOCODAD_DEVICE: cuda
  train:
    <<: *gpu
    entrypoint: ["mocodad", "train", "/footage", "--output", "/data/model.safetensors", "--device", "cuda"]
  cameras:
    <<: *gpu
    build:
      args:
        <<: *gpu-args
        PACKAGES: libgl1 libglib2.0-0
        ONNXRUNTIME: onnxruntime-gpu
    command: ["/cameras.toml", "--url", "http://mocodad:8000", "--device", "cuda"]
