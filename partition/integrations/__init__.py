"""FoldLoader under Accelerate and Hugging Face's Trainer. Lightning needs no import."""
