"""The paper's other variants. They reuse the layers, the training loop and the evaluation."""
