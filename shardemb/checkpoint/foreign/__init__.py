"""What other programs have written: their checkpoints, safetensors files and state dicts."""
