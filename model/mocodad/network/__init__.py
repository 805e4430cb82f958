"""The published network and its diffusion schedule."""
