"""What Sluice knows about Hugging Face's libraries. None of them is imported unless the model or the job needs it."""
