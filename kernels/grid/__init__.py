"""What the GPU and TPU back ends share."""
