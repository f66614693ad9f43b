"""Fine-tuning, and the study of transfer."""
